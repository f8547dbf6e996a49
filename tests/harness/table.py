"""The one table of cases that every back end runs, and which of them each back end must take.

Cases share a type, head size, head ratio and kind of band where they can, since each new mix compiles a kernel.
"""

from dataclasses import replace

from harness.case import Case, documents

F16, F32 = "float16", "float32"
TOP_LEFT = "top_left"

# Small, and between them they reach every part of the kernels: the set to run under compute-sanitizer.
# At some other shapes, such as 200 x 200, cuBLAS's float64 product in the reference itself faults under racecheck.
SANITIZE = [
    Case((201, 201), causal=True),
    Case((333,), window=(30, 33), max_logit=True),
    Case((700, 0, 65), (650, 9, 300), heads=(6, 2), batching="gaps", window=(127, 0)),
    Case((130, 0, 1, 257), (70, 9, 0, 300), heads=(4, 1), dim=128, batching="gaps", causal=True),
    Case((300, 77), heads=(8, 1), dim=128, dtype=F16, batching="padded", window=(100, 0)),
    Case((150,), (270,), heads=(2, 1), dim=256, causal=True, lse_gradient=True),
    Case((140, 65), dim=192, v_dim=128, batching="packed", causal=True),
    Case((130,), dim=59, view="unaligned"),
    Case((150, 70), heads=(4, 2), batching="padded", bias="1hqk", mask="b1qk", alibi="h", sinks=True),
    Case((150, 70), dim=128, batching="gaps", key_range="documents", softcap=2.0, dropout_p=0.2),
    Case((330, 70), heads=(4, 2), dim=128, batching="gaps", causal=True, fp8="e5m2"),
    Case((150,), (270,), heads=(2, 1), dim=256, window=(200, 0), fp8="e4m3"),
]

BANDS = [
    Case((1,)),
    Case((64,)),
    Case((128, 128), causal=True),
    Case((129,), causal=True),
    Case((391,)),
    Case((520,), causal=True, scale=0.3),
    Case((257,), window=(0, 0), lse_gradient=True),
    Case((400,), window=(127, 0)),
    Case((400,), window=(0, 127)),
    Case((450,), window=(64, 64)),
    Case((700,), window=(256, 131)),
    Case((300,), window=(70, None)),
    Case((300,), window=(-1, 70)),
    Case((300,), window=(1000, 1000)),
    Case((200,), scale=-0.2, causal=True, max_logit=True),
    Case((200,), scale=0.0, causal=True, max_logit=True),
    # Unequal lengths leave rows that see nothing, or keys that nobody sees.
    *(
        Case((q, q), (kv, kv), diagonal=diagonal, **band)
        for q, kv in [(70, 421), (421, 70)]
        for diagonal in ["bottom_right", TOP_LEFT]
        for band in [{"causal": True}, {"window": (40, 9)}]
    ),
    Case((1, 1, 1), (777,) * 3, heads=(8, 2), dim=128),
    Case((4, 4), (900, 900), heads=(8, 2), dim=128, window=(300, 0)),
    Case((300,), (1,), lse_gradient=True),
    Case((300, 300), causal=True, deterministic=False),
]

HEADS = [
    Case((210,), heads=(4, 2), window=(50, 0)),
    Case((210,), heads=(6, 2), causal=True),
    Case((210,), heads=(7, 1), window=(60, 60)),
    Case((210,), heads=(16, 2), window=(127, 0)),
    Case((300,), heads=(4, 1), dtype=F16, causal=True),
    Case((300,), dim=128),
    Case((300,), dim=128, window=(17, 90)),
    Case((400,), heads=(8, 2), dim=128, window=(192, 64)),
    Case((190,), (333,), heads=(3, 1), dim=128, dtype=F16, window=(200, 0), diagonal=TOP_LEFT),
    Case((210,), heads=(7, 1), dim=128, causal=True),
    Case((300,), dim=192, v_dim=128, causal=True, max_logit=True),
    Case((300,), heads=(4, 1), dim=192, v_dim=128, dtype=F16, window=(33, 0)),
    Case((270,), dim=256, dtype=F16),
    Case((270,), heads=(4, 2), dim=256, window=(63, 0)),
    *(Case((130,), dim=dim) for dim in (1, 8, 40, 59, 72, 104, 160, 250)),
    Case((300,), heads=(4, 2), dim=96, v_dim=88, causal=True),
    Case((130,), dim=32, v_dim=128),
    Case((130,), dim=128, v_dim=24),
    Case((130,), dim=64, v_dim=256),
    Case((70,), dim=512, causal=True),
    Case((70,), dim=320, v_dim=300, dtype=F16),
    Case((200, 200), heads=(4, 2), dtype=F32, window=(70, 3), lse_gradient=True, max_logit=True),
    Case((90, 131), (200, 40), dim=111, dtype=F32, batching="gaps", causal=True),
]

BATCHES = [
    *(Case((150,) * 3, heads=(4, 2), window=(50, 0), layout=layout) for layout in ("sbhd", "bhsd")),
    *(Case((150, 150), causal=True, view=view) for view in ("sliced", "unaligned", "strided")),
    Case((200, 0, 63, 129), batching="padded"),
    Case((200, 5, 0), (31, 260, 9), batching="padded", causal=True, layout="sbhd", index_dtype="int64"),
    Case((200, 5, 70), (31, 260, 0), batching="padded", window=(20, 20), diagonal=TOP_LEFT, layout="bhsd"),
    Case((200, 0, 63, 129), batching="packed", max_logit=True),
    Case((1, 255, 130, 64), batching="packed", causal=True, max_seqlen=True, view="sliced"),
    Case((200, 5, 70, 0), (31, 260, 0, 8), batching="packed", causal=True, index_dtype="int64"),
    *(Case((4,), (0,), dim=dim, window=window) for dim, window in ((64, None), (64, (3, 0)), (256, None))),
    Case((200, 5, 70, 0), (31, 260, 0, 8), batching="gaps", causal=True, diagonal=TOP_LEFT, lse_gradient=True),
    Case((300, 1, 190), batching="gaps", window=(64, 64), view="strided"),
    Case(documents(40, 90, 1), batching="packed"),
    Case(documents(12, 200, 2), heads=(8, 2), dim=128, batching="packed", causal=True),
    Case((100, 190), heads=(2, 1), dim=256, batching="gaps", window=(150, 0)),
    Case((0, 0), (5, 3), batching="packed"),
    Case((5, 3), (0, 0), batching="packed", max_logit=True),
    Case((0,), (7,)),
    Case((7,), (0,)),
]

# Several work items for each of 132 persistent blocks, or sequences of very many tiles.
LARGE = [
    Case((1100,) * 6, heads=(16, 16), causal=True),
    Case((900,) * 4, (1300,) * 4, heads=(24, 24), dim=128),
    Case((1500,) * 3, heads=(32, 8), dim=128, causal=True),
    Case((1000,) * 8, heads=(32, 4), window=(127, 0)),
    Case((2100,) * 4, heads=(12, 12), window=(64, 64), layout="bhsd"),
    Case((2100,) * 4, heads=(12, 12), dtype=F16, window=(250, 261), layout="sbhd"),
    Case((1500,) * 6, heads=(16, 4), dim=128, window=(192, 64)),
    Case((500,) * 8, (2500,) * 8, heads=(16, 4), dim=128, window=(1023, 0)),
    Case((1300,) * 6, (700,) * 6, heads=(14, 2), dim=128, window=(300, 0)),
    Case((1300,) * 6, heads=(12, 4), window=(100, 11), diagonal=TOP_LEFT),
    Case((1100,) * 4, heads=(16, 8), dim=256, causal=True),
    Case((1500,) * 4, heads=(12, 6), dim=256, window=(500, 0)),
    Case((1100,) * 4, heads=(16, 16), dim=192, v_dim=128, causal=True, max_logit=True),
    Case((6001,), heads=(1, 1), causal=True),
    Case((5003,), heads=(2, 1), dim=128, window=(3000, 0)),
    Case((6001,), heads=(1, 1), window=(64, 64)),
    Case((3,) * 2, (40_000,) * 2, heads=(8, 2), dim=128, causal=True),
    Case(documents(24, 1500, 3), heads=(16, 4), dim=128, batching="packed", causal=True),
    Case(documents(80, 400, 4), heads=(16, 16), batching="packed"),
    Case(documents(24, 1800, 5), heads=(12, 12), batching="gaps", window=(64, 64)),
    Case(documents(20, 900, 6), documents(20, 1200, 7), heads=(16, 16), batching="padded", causal=True),
    Case((1100,) * 4, heads=(32, 8), dim=128, causal=True, deterministic=False),
    Case((1000,) * 8, heads=(32, 4), window=(127, 0), sinks=True),
    Case((600,) * 8, heads=(16, 16), bias="1hqk"),
    Case((64,) * 40, (256,) * 40, heads=(16, 16), window=(128, 0)),  # many items of one step
    Case((520,) * 8, heads=(16, 16), dropout_p=0.1),
    Case((1100,) * 4, heads=(16, 16), dim=128, causal=True, alibi="h"),
    Case((2000,) * 3, heads=(12, 12), key_range="documents"),
    Case((1000,) * 6, heads=(12, 12), mask="b1qk"),
]

FEATURES = [
    *(Case((140, 140), (200, 200), bias=axes) for axes in ("bhqk", "1hqk", "b1qk", "qk", "b11k", "hq1", "k")),
    Case((141, 141), (203, 203), bias="1hqk", bias_float32=True, bias_holes=True, causal=True),
    Case((200, 33), heads=(4, 2), dim=128, batching="padded", bias="bhqk", window=(40, 7)),
    Case((200, 33, 90), batching="packed", bias="1hqk", causal=True),
    *(Case((4,), (0,), dim=dim, bias="qk", mask="qk", sinks=True) for dim in (64, 256)),
    Case((331, 331, 331), (328, 328, 328), heads=(4, 2), bias="1hqk", window=(250, 100)),
    *(Case((300, 300), mask=axes) for axes in ("bhqk", "b1qk", "b11k", "qk")),
    Case((1100,), heads=(2, 1), mask="qk", sparse_mask=True),
    Case((700, 333), (2300, 900), heads=(6, 2), dim=128, batching="packed", causal=True, mask="1hqk", sparse_mask=True),
    Case((2300,), (400,), heads=(1, 1), dim=256, mask="qk", sparse_mask=True, bias="qk"),
    *(Case((400, 400), key_range=kind) for kind in ("documents", "prefix", "random")),
    Case((300, 9, 150), batching="gaps", key_range="documents", causal=True, index_dtype="int64"),
    Case((300,), dim=128, causal=True, alibi="h"),
    Case((70, 200), (1500, 90), heads=(8, 2), batching="packed", window=(1400, 0), alibi="bh", max_logit=True),
    *(Case((90, 200), (250, 60), batching="packed", alibi="bh", diagonal=d) for d in ("bottom_right", TOP_LEFT)),
    Case((270,), heads=(4, 2), dim=256, window=(100, 0), softcap=2.0, max_logit=True),
    Case((200,), dtype=F16, softcap=50.0, scale=1.0),
    Case((300,), heads=(8, 1), window=(127, 0), sinks=True, max_logit=True),
    Case((200, 5, 70), (31, 260, 0), batching="gaps", causal=True, sinks=True, lse_gradient=True),
    Case((200, 200), dropout_p=0.1),
    Case((300, 70), heads=(4, 2), batching="packed", window=(50, 50), dropout_p=0.5),
    *(
        Case(
            (170, 60),
            (200, 90),
            heads=(4, 2),
            dim=dim,
            dtype=dtype,
            batching="padded",
            window=(120, 30),
            bias="1hqk",
            mask="b1qk",
            key_range="prefix",
            alibi="h",
            softcap=5.0,
            sinks=True,
            dropout_p=0.2,
            lse_gradient=True,
            max_logit=True,
        )
        for dim, dtype in [(128, F16), (40, F32)]
    ),
]

DECODING = [
    Case((1, 1, 1), (300, 0, 17), heads=(8, 2), dim=128, batching="padded", page_size=16),
    Case((4, 4), (700, 256), heads=(4, 1), batching="padded", page_size=256, window=(100, 0), sinks=True),
    Case((1, 130, 3), (200, 130, 70), batching="packed", page_size=32, causal=True, softcap=3.0, alibi="h"),
    Case((200, 70), heads=(4, 2), batching="packed", window=(90, 0), batch_invariant=True),
]

CASES = SANITIZE + BANDS + HEADS + BATCHES + FEATURES + DECODING + LARGE

# Tensors that are FP8 already. Their scales differ by sequence and head.
FP8 = [
    replace(case, fp8=case.fp8 or "e5m2")
    for case in [
        Case((64,)),
        Case((200,), dim=128),
        Case((201, 201), heads=(4, 2), dim=128, causal=True, max_logit=True),
        Case((333,), window=(30, 33), fp8="e4m3"),
        Case((300,), heads=(8, 2), dim=128, dtype=F16, window=(127, 0), lse_gradient=True),
        Case((150,), (270,), heads=(2, 1), dim=256, causal=True),
        Case((140, 65), dim=192, v_dim=128, batching="packed", causal=True, fp8="e4m3"),
        Case((130,), dim=80, v_dim=48, scale=-0.2),
        # The two diagonals differ here, in both passes.
        *(
            Case((q,), (kv,), window=(40, 9), diagonal=diagonal)
            for q, kv in [(70, 321), (321, 70)]
            for diagonal in ["bottom_right", TOP_LEFT]
        ),
        Case((130, 0, 1, 257), (70, 9, 0, 300), heads=(4, 1), dim=128, batching="gaps", causal=True),
        Case((200, 5, 0), (31, 260, 9), heads=(6, 2), batching="padded", layout="sbhd", index_dtype="int64"),
        Case(documents(20, 90, 1), batching="packed", max_seqlen=True),
        Case((150, 150), causal=True, layout="bhsd", deterministic=False),
        *(Case((150, 150), causal=True, view=view) for view in ("sliced", "unaligned", "strided")),
        Case((0, 4), (5, 0), batching="packed"),
        Case((1, 1), (777, 777), heads=(8, 2), dim=128),
        Case((130,), dim=59),
        Case((70,), dim=512, v_dim=300, dtype=F16, causal=True, fp8="e4m3"),
        Case((140, 140), (200, 200), bias="1hqk"),
        Case((141,), (203,), dim=128, bias="b11k", bias_float32=True, bias_holes=True),
        Case((200, 200), mask="b1qk"),
        Case((1200,), heads=(1, 1), causal=True),  # more parts of items than blocks
        Case((900,), heads=(2, 1), dim=128, mask="qk", sparse_mask=True),
        Case((300, 9), batching="gaps", key_range="documents", causal=True),
        Case((90, 200), (250, 60), batching="packed", alibi="bh"),
        Case((200,), heads=(4, 2), dim=128, window=(100, 0), softcap=2.0, max_logit=True),
        Case((200,), heads=(8, 1), window=(127, 0), sinks=True),
        Case((150, 150), heads=(4, 2), dropout_p=0.2),
        replace(FEATURES[-2], fp8="e4m3"),  # every option at once
        *DECODING,
        Case((1500,) * 3, heads=(32, 8), dim=128, causal=True),
        Case((2100,) * 4, heads=(12, 12), window=(250, 261)),
        Case((1100,) * 4, heads=(16, 8), dim=256, causal=True, fp8="e4m3"),
        Case(documents(24, 1500, 3), heads=(16, 4), dim=128, batching="packed", causal=True),
        Case((3,) * 2, (40_000,) * 2, heads=(8, 2), dim=128, causal=True),
    ]
]

# What each back end must take. It must refuse the rest.
TAKES = {
    "cpu": lambda case: True,
    "portable": lambda case: True,
    "hopper": lambda case: case.dtype != F32 and max(case.dim, case.out_dim) <= 256,
}
