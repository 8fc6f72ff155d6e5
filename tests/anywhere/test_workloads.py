import functools
import gzip
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import following
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import gemmery
from gemmery.planner import VENDOR, Plan
from gemmery.workloads import text as texts
from gemmery.workloads import workload as workloads
from gemmery.workloads.document import Document
from gemmery.workloads.reading import read


@pytest.fixture
def reading(tmp_path):
    def run(content, *args, **kwargs):
        content = json.dumps(content, indent=1) if isinstance(content, (dict, list)) else content
        (tmp_path / "input").write_bytes(content.encode() if isinstance(content, str) else content)
        return read(tmp_path / "input", *args, **kwargs)

    return run


def counts(workload):
    return {str(row.product): row.calls for row in workload.rows}


# Tables

TABLE = "name,M,N,K,dtype,count\nup,8,24,4096,fp16,3\n"


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        TABLE.encode("utf-16-be"),
        TABLE.encode("utf-32"),
        gzip.compress(TABLE.encode()),
        TABLE.replace("\n", "\r"),
        "Shapes, with m, n and k\r\n\r\nCalls;k;m;n;DType\r\n3;4.096;8,0;24;FP16\r\n;;;;\r\n",
        "count\tm\tn\tk\tdata type\tnote\n3\t8\t24\t4\xa0096\thalf\tcafé\n".encode("cp1252"),
        ' M , N , K , dtype , note, count\n8.0, 24, "4,096", torch.float16,"two\nlines, 1, 2, 3",3',
        "| m | n | k | dtype | count |\n|---|--:|---|---|---|\n| 8 | 24 | 4096 | `fp16` | 3 |\n",
        "# m  n  k  dtype  count\n 8  24  4.096000e+03  f16  3\n",
        "shape,dtype,count\n8x24×4096,fp16,3\n",
        "m,n,k,dtype\n8,24,4096,fp16\nk,n,m,count,dtype\n4096,24,8,2,fp16\n",
        TABLE + "Total,8,24,4096,,3\nstep 1, loss 3.2\n",
    ],
    ids=range(14),
)
def test_a_table_is_read_however_it_was_saved(content, reading):
    assert counts(reading(content)) == {"8x24x4096 float16 nt": 3}


def test_a_table_carries_the_whole_product(reading):
    found = reading(
        "op,b,m,n,k,dtype,layout,bias,activation,speed\n"
        "linear,,8,24,40,tf32,nn,24,gelu,1\ngated_linear,,8,24,40,,,,,2\nbmm,5,8,24,40,int8,TN,no,,3\n"
    )
    assert counts(found) == {
        "8x24x40 tf32 nn bias gelu": 1,
        "8x24x40 bfloat16 nt gated silu": 1,
        "5x8x24x40 int8 tn": 1,
    }
    assert found.flops == 2 * 8 * 24 * 40 * 8
    assert all(text in " ".join(found.notes) for text in ("bfloat16 is assumed", "not read: speed"))


@pytest.mark.parametrize(
    "convention, products, said",
    [
        (None, ["8x24x40 bfloat16 tn", "2x3x4 bfloat16 nn"], "n is row-major"),
        ("fuser", ["8x24x40 bfloat16 nt", "2x3x4 bfloat16 tt"], "Fuser's"),
        ("BLAS", ["24x8x40 bfloat16 nt", "3x2x4 bfloat16 nn"], "column-major"),
    ],
)
def test_layout_letters_are_read_as_the_note_says(convention, products, said, reading):
    for table in ("m,n,k,layout\n8,24,40,TN\n2,3,4,NN", "m,n,k,transA,transB\n8,24,40,T,N\n2,3,4,N,N"):
        found = reading(table, convention=convention)
        assert list(counts(found)) == products and said in " ".join(found.notes)


def test_deepbenchs_transposes_are_read_as_blas_means_them(reading):
    found = reading("Dense Matrix Multiplication,M,N,K,A Transpose,B Transpose\n,8,24,40,T,N\n,2,3,4,N,N\n")
    assert list(counts(found)) == ["24x8x40 bfloat16 nt", "3x2x4 bfloat16 nn"]


@pytest.mark.parametrize("heading", [",,,\nConvolution,,,\n,W,H,C", "\n,W,H,C", "RNN,Units,N,Steps"])
def test_a_table_of_something_else_is_not_read_as_gemms(heading, reading):
    found = reading(f"name,m,n,k\n,rows,cols,depth\n,1,2,3\n{heading}\n,7,7,7\n\n,8,8,8\nk,n,m\n6,5,4\n")
    assert list(counts(found)) == ["4x5x6 bfloat16 nt", "1x2x3 bfloat16 nt"]
    assert found.skipped["the row belongs to a table of something else"] == 2


@pytest.mark.parametrize(
    "between", ["\nDecoder,,,", "\nhead,TBD,TBD,TBD", "\n# a,b,c,d", "head,tokens,vocab,width"]
)
def test_a_gap_or_a_row_of_words_does_not_end_a_table(between, reading):
    assert len(reading(f"name,m,n,k\n,1,2,3\n{between}\n,4,5,6\n")) == 2


OTHER_TOOLS = {
    "M,N,K,dtype,outdtype,bias\n8,24,40,torch.bfloat16,torch.float32,True": (
        "8x24x40 bfloat16 to float32 nt bias"
    ),
    "M,N,K,q_dtype_w\n8, 24, 40,torch.int8": "8x24x40 int8 nt",
    "M,N,K,dtype,q_dtype_w\n8,24,40,torch.float16,torch.float8_e4m3fnuz": (
        "8x24x40 float8_e4m3fnuz to float16 nt"
    ),
    "Provider,OperationKind,m,n,k,A,B,C,D,alpha,beta,batch_count\n"
    "CUTLASS,gemm,8,24,40,bf16:row,bf16:column,void:column,f32:column,1,0.5,3": (
        "3x8x24x40 bfloat16 to float32 nt c"
    ),
    "OperationKind,m,n,k,A,B,C,alpha\ngemm,8,24,40,tf32:column,tf32:row,f32:column,2": (
        "8x24x40 tf32 tn alpha"
    ),
    "name,param: M,param: N,param: K,param: stride_A,param: stride_B,param: dtype_A_B,param: B,name_count\n"
    """aten::bmm,8,24,40,"(320, 40, 1)","(960, 24, 1)","('c10::Half', 'c10::Half')",2,1""": (
        "2x8x24x40 float16 nn"
    ),
    "op,groups,m,n,k\ngrouped_mm,4,8,24,40": "4x8x24x40 bfloat16 nt grouped",
}


@pytest.mark.parametrize("table", OTHER_TOOLS, ids=OTHER_TOOLS.values())
def test_other_tools_tables(table, reading):
    for text in (table, table.upper()):
        assert counts(reading(text)) == {OTHER_TOOLS[table]: 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("name", ["a→b", "Größe", "注意力", "8×24"])
def test_names_survive_any_unicode_encoding(name, encoding, reading):
    assert reading(f"m,n,k,name\n1,2,3,{name}\n".encode(encoding)).rows[0].name == name


def test_skipped_rows_are_counted_and_explained(reading):
    found = reading("m,n,k,dtype\n8,8,8,fp16\n-1,8,8\n2.5,8,8\n8,0,8\n8,8,8,complex32\n8,8\n")
    assert found.omissions == [
        "Skipped 2 (first at line 3): m is not a whole number.",
        "Skipped 1 (line 5): the product is empty.",
        "Skipped 1 (line 6): gemmery has no kernel for complex32.",
        "Skipped 1 (line 7): k is empty.",
    ]


@pytest.mark.parametrize(
    "content, message",
    [
        ("m;n;k\n8;8;8\n\n8.000;8;8\n", "line 4: m is '8.000', which may be 8 or 8000"),
        ("m,n,k\n1.28E+05,8,8\n", "line 2: .* may have been rounded"),
        ("m,n,k\n4,096,8,8\n", "line 2: the row has 4 cells and the header 3"),
        ("title\nm,n,k,M\n1,2,3,4\n", "line 2: the columns 'm' and 'M' both mean m"),
        ('m,n,k,name\n1,2,3,"open\n4,5,6,next\n', "line 2: a quotation mark is not closed"),
        ("m,n,k\n", "this table holds no GEMMs"),
        ("", "it is empty"),
        ("Dear diary,\n", "found no GEMMs"),
        ('{"a": 1}', "found no GEMMs"),
        (b"\x7fELF" + bytes(range(256)), "it is not text"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (gzip.compress(TABLE.encode())[:-9], "damaged or cut short"),
        (gzip.compress(b"\n" * (64 << 20)), "more than 600 times its size"),
        ("[" * 200_000, "nested more than 100 deep"),
        ('{"a":\n' + "[" * 101 + "]" * 101 + "}", "line 2: .* nested more than 100 deep"),
        ("x" * (18 << 20), "line 1: the line is longer than 16 MiB"),
        ("m,n,k,name\n1,2,3," + "x" * (17 << 20) + "\n", "line 2: the line is longer than 16 MiB"),
        ('{"traceEvents": [\n{"name": "aten::mm"},\n{"name": "at', "line 3: the JSON ends early"),
        ('{"traceEvents": [\n{"name" "aten::mm"}' + " " * 99, "line 2: bad JSON"),
        ('{"traceEvents": [{"name": "aten::mm"}]}', "record_shapes=True"),
        ('{"format": "gemmery workload", "version": 2, "rows": []}', "version is 2.*upgrade"),
        ('{"format": "gemmery workload", "version": 1, "rows": [{"m": 1}]}', "row 1 needs"),
        ('{"a": "' + "x" * (17 << 20) + '"}', "line 1: a JSON value is longer than 16 MiB"),
        ('{"a": 1}\n{"a": 2}', "line 2: a second JSON document"),
        ('{"model_type": "llama"}', "give --tokens"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_is_refused_with_its_cause(content, message, reading):
    with pytest.raises(ValueError, match=f"input: .*{message}"):
        reading(content)


def test_the_number_of_different_products_is_limited(reading, monkeypatch):
    monkeypatch.setattr(workloads, "MOST_PRODUCTS", 2)
    with pytest.raises(ValueError, match="line 4: there are more than 2 different GEMMs"):
        reading("m,n,k\n1,1,1\n2,2,2\n3,3,3\n")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


def parsed(whole, size):
    document = Document(texts.Text(whole[i : i + size] for i in range(0, len(whole), size)))
    with document.entered():
        return json.loads(json.dumps(document.value(), default=float))


@settings(max_examples=40, derandomize=True)
@given(st.lists(JSON, max_size=5), st.integers(1, 40))
def test_json_may_be_cut_into_chunks_anywhere(values, size):
    assert parsed(json.dumps(values, indent=1), size) == values


def test_json_may_be_as_lax_as_its_writers_are():
    whole = '{"a": [NaN, -Infinity, 1,\n], "b": "NaN,] \x01\t", "c": 18446744073709551616,} Done.'
    assert parsed(whole, 99) == {"a": [None, -float("inf"), 1], "b": "NaN,]   ", "c": 2**64}


@given(st.text("ab\n"), st.integers(1, 9))
def test_lines_may_be_cut_into_chunks_anywhere(whole, size):
    chunks = (whole[i : i + size] for i in range(0, len(whole) + 1, size))
    assert list(texts.Text(chunks).lines()) == [x for x in enumerate(whole.split("\n"), 1) if x[1]]


# Logs


def cublaslt(a, b, d, compute="", level="Trace", function="cublasLtMatmul", beta=0):
    return (
        f"[2026-01-01 00:00:00][cublasLt][7][{level}][{function}] A=0X10 Adesc=[type={a}] B=0X20 "
        f"Bdesc=[type={b}] C=0X30 Cdesc=[type={d}] D=0X30 Ddesc=[type={d}] "
        f"computeDesc=[computeType=COMPUTE_32F {compute}] algo=[algoId=66] beta={beta} stream=0X0"
    )


def cublas(function, math="DEFAULT", **changes):
    arguments = dict.fromkeys(("transa", "transb"), "CUBLAS_OP_N(0)") | {"m": 24, "n": 8, "k": 40}
    arguments |= {"A": "POINTER (IN HEX:0x0x10)", "lda": 24, "ldb": 40, "ldc": 24} | changes
    return (
        f"I! cuBLAS (v13.0) function cublasStatus_t cublas{function}(cublasHandle_t, int) called:\n"
        + "".join(f"i!  {name}: type=any; val={value}\n" for name, value in arguments.items())
        + f"i!Process=1; Thread=2; GPU=0; MathMode=CUBLAS_{math}_MATH\ni! COMPILED WITH: GNU GCC/G++"
    )


WEIGHT, INPUT, OUTPUT = (f"R_16F rows={r} cols={c} ld={r}" for r, c in ((40, 24), (40, 8), (24, 8)))
LINES = {
    "rocblas-bench -f gemm -r f32_c -m 24 -n 8 -k 40": "8x24x40 complex64 nn",
    "GemmTunableOp_Half_TN,tn_24_8_40_ld_40_40_24": "8x24x40 float16 nt",
    "GemmTunableOp_tf32_NT,nt_24_8_40,Default,0.1": "8x24x40 tf32 tn",
    '"GemmAndBiasTunableOp_BFloat16_TN";"tn_24_8_40_ld_40_64_24"': "8x24x40 bfloat16 nt strided bias",
    "GemmStridedBatchedTunableOp_double_NN,nn_24_8_40_B_3_ld_24_40_24": "3x8x24x40 float64 nn",
    "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_32_8_48_ld_48_48_32_rw_1_bias_None": (
        "8x32x48 float8_e5m2×float8_e4m3fn to float16 nt row_scales"
    ),
    "hipblaslt-bench -m 24 -n 8 -k 40 --transA T --bias_vector --activation_type gelu": (
        "8x24x40 float16 nt bias gelu_tanh"
    ),
    "[rank0] hipblaslt-bench --sizem=24 \\\n --sizen=8 --sizek=40 -r bf16_r --d_type f32_r --beta -1": (
        "8x24x40 bfloat16 to float32 nn c"
    ),
    "./rocblas-bench -f gemm_batched -r d --transposeB T -m 24 -n 8 -k 40 --batch_count 3 --alpha 2": (
        "3x8x24x40 float64 tn alpha"
    ),
    cublaslt(
        WEIGHT, INPUT, OUTPUT, "transa=OP_T epilogue=EPILOGUE_RELU_BIAS"
    ): "8x24x40 float16 nt bias relu",
    cublaslt(WEIGHT, INPUT, OUTPUT, "transa=OP_T epilogue=EPILOGUE_DRELU", beta="?"): "8x24x40 float16 nt c",
    cublaslt(*(f"R_32F rows={r} cols={c} ld={c} order=ORDER_ROW" for r, c in ((8, 40), (40, 24), (8, 24)))): (
        "8x24x40 float32 nn"
    ),
    cublaslt(
        *(f"R_8F_E4M3 rows=256 cols={c} ld=256" for c in (384, 8)),
        "R_16BF rows=384 cols=8 ld=384",
        "transa=OP_T aScaleMode=BLK128x128_32F bScaleMode=VEC128_32F",
    ): "8x384x256 float8_e4m3fn nt block_scales 128x128",
    "hipblaslt-bench -m 24 -n 8 -k 64 --transA T --a_type f8_fnuz_r --b_type bf8_fnuz_r --scaleA 1": (
        "8x24x64 float8_e5m2fnuz×float8_e4m3fnuz nt scales"
    ),
    "hipblaslt-bench -m 24 -n 8 -k 64 --transA T -r f4_r --d_type f16_r --scaleA 3 --scaleB 3": (
        "8x24x64 float16 nt mxfp4 weights 1x32"
    ),
    "hipblaslt-bench --grouped_gemm -m 24 -n 5 -k 40 -m 24 -n 11 -k 40 --transA T": (
        "2x8x24x40 float16 nt grouped"
    ),
    "- { function: matmul, M: 24, N: 8, K: 40, transA: T, transB: N, gradient: false, bias_vector: true, "
    "a_type: bf16_r, b_type: bf16_r, activation_type: none, call_count: 1 }": "8x24x40 bfloat16 nt bias",
    """- { rocblas_function: "rocblas_dgemm", transA: 'N', transB: 'T', M: 24, N: 8, K: 40, beta: 1.0 }""": (
        "8x24x40 float64 tn c"
    ),
    cublas("Sgemm_v2", "TF32_TENSOR_OP", transa="CUBLAS_OP_T(1)", lda=40): "8x24x40 tf32 nt",
    cublas(
        "GemmStridedBatchedEx",
        **dict.fromkeys(("Atype", "Btype", "Ctype"), "CUDA_R_16BF(14)"),
        **{"strideA": 960, "strideB": 320, "batchCount": 3},
    ): "3x8x24x40 bfloat16 nn",
}


@pytest.mark.parametrize("line", LINES, ids=LINES.values())
def test_a_log_line_is_turned_to_row_major(line, reading):
    found = reading(f'{{"loss": 3.2}}\n{line}\nstep 2\n\n\x1b[32m{line.upper()}\x1b[0m\r\n')
    assert counts(found) == {LINES[line]: 2}
    assert found.omissions == ["Skipped 2 (first at line 1): the line is not a call of a GEMM."]


def test_a_log_may_start_with_json_and_tables(reading):
    log = f"LlamaConfig {json.dumps({'model_type': 'llama'}, indent=2)}\n"
    assert reading(log, 1).kind == "model configuration"
    assert counts(reading(log + "name, shape\nrocblas-bench -m 2 -n 3 -k 4")) == {"3x2x4 float32 nn": 1}


def test_a_profile_counts_calls_but_not_twice(reading):
    profile = '- { rocblas_function: "rocblas_sgemm", M: 2, N: 3, K: 4, call_count: 2 }\n'
    for log in (profile, "rocblas-bench -m 2 -n 3 -k 4\n" * 2 + profile):
        assert counts(reading(log)) == {"3x2x4 float32 nn": 2}


def test_cublaslt_calls_count_once_at_any_level(reading):
    def line(level, function="cublasLtMatmul"):
        return cublaslt(WEIGHT, INPUT, OUTPUT, "transa=OP_T", level, function) + "\n"

    query = line("Api", "cublasLtMatmulAlgoGetHeuristic")
    for log in (line("Api") + line("Trace"), line("Api"), line("Trace", "cublasLtHSHMatmul")):
        assert counts(reading(query + log)) == {"8x24x40 float16 nt": 1}


def test_a_log_explains_the_lines_that_it_skips(reading):
    found = reading(
        "Validator,PT_VERSION,2.9\n     12 rocblas-bench -f gemm -m 2 -n 3 -k 4\nrocblas-bench -f axpy -n 5\n"
        "rocblas-bench -f gemm -m 2 -n\n"
        "rocblas-bench -f gemm -r i4_r -m 2 -n 3 -k 4\nGemmTunableOp_Half_TN,tn_2_3\n"
    )
    assert counts(found) == {"3x2x4 float32 nn": 12}
    assert [text.split(": ", 1)[0] for text in found.omissions] == [
        f"Skipped 1 (line {i})" for i in (3, 4, 5, 6)
    ]


# Traces and recordings


def program():
    x, weight, bias = torch.randn(2, 4, 40), torch.randn(24, 40), torch.randn(24)
    for _ in range(3):
        F.linear(x, weight, bias)
    torch.einsum("bmk,bkn->bmn", x, torch.randn(2, 40, 3))
    torch.addmm(torch.randn(24, 5), weight, torch.randn(40, 10)[:, :5], beta=2, alpha=3)
    weight @ x[0, 0]
    with torch.autocast("cpu", torch.bfloat16):
        torch.bmm(x, x.mT)
    torch.empty(0, 40) @ weight.mT


PROGRAM = {
    "8x24x40 float32 nt bias": 3,
    "2x4x3x40 float32 nn": 1,
    "24x5x40 float32 nn strided alpha c": 1,
    "24x1x40 float32 nt": 1,
    "2x4x4x40 bfloat16 nt": 1,
}


def test_a_trace_counts_each_product_once(tmp_path):
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        program()
    profile.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    found = read(tmp_path / "trace.json.gz")
    assert counts(found) == PROGRAM and found.omissions == ["Skipped 1: the product is empty."]


def test_nesting_goes_by_time_and_thread_not_by_order(reading):
    def event(name, ts, dur, *dims, tid=1):
        args = {"Input Dims": dims, "Input type": ["float"] * len(dims)}
        return {"ph": "X", "name": f"aten::{name}", "pid": 1, "tid": tid, "ts": ts, "dur": dur, "args": args}

    events = [
        event("mm", 2, 5, [8, 40], [40, 24]),
        event("linear", 0, 10, [2, 4, 40], [24, 40]),
        event("linear", 1, 10, [2, 4, 40], [7, 40], tid=2),  # nothing shows inside this one
        event("bmm", 10, 10, [2, 3, 4], [2, 4, 5]),
        event("addmm_", 11, 2, [3, 5], [3, 4], [4, 5]),
    ]
    expected = {"8x24x40 float32 nn": 2, "8x7x40 float32 nt": 2, "2x3x5x4 float32 nn": 2}
    assert counts(reading(events * 2)) == counts(reading({"traceEvents": events[::-1] * 2})) == expected


def test_other_operators_arguments_may_hold_anything(reading):
    product = {"name": "aten::mm", "args": {"Input Dims": [[2, 3], [3, 4]], "Input type": ["float"] * 2}}
    others = [
        {"name": "aten::mul", "args": x} for x in ({"a": [1]}, {"a": "}"}, {"a": '"}'}, {"a": {"b": 1}})
    ]
    assert counts(reading([*others, product])) == {"2x4x3 float32 nn": 1}
    whole = json.dumps(others, indent=1)
    with pytest.raises(ValueError, match=f"line {whole.count(chr(10)) + 1}: bad JSON"):
        reading(whole[:-1] + ",oops]")


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def newer_calls():
    """On the meta device, since a CPU has no kernels for most of them."""
    x, weight = blank(256, 512, dtype=torch.float8_e4m3fn), blank(384, 512, dtype=torch.float8_e4m3fn).T
    scales, offs = functools.partial(blank, dtype=torch.float32), blank(4, dtype=torch.int32)
    rows, blocks = F.ScalingType.RowWise, F.ScalingType.BlockWise128x128
    torch.addmm(scales(48), blank(32, 64), blank(64, 48), out_dtype=torch.float32)
    torch.baddbmm(scales(2, 32, 48), blank(2, 32, 64), blank(2, 64, 48), torch.float32, beta=0, alpha=3)
    F.scaled_mm(x, weight, scales(256, 1), rows, scales(1, 384), rows)
    F.scaled_mm(x, weight, scales(4, 256).T, F.ScalingType.BlockWise1x128, scales(3, 4).T, blocks)
    torch._scaled_mm(x, weight, scales(4, 256).T, scales(4, 384), out_dtype=torch.bfloat16)
    F.grouped_mm(blank(10, 64), blank(4, 48, 64).mT, offs=offs)
    F.grouped_mm(blank(32, 48).T, blank(32, 64), offs=offs)
    torch._weight_int8pack_mm(blank(8, 64), blank(48, 64, dtype=torch.int8), blank(48))


NEWER_CALLS = {
    "32x48x64 bfloat16 to float32 nn bias": 1,
    "2x32x48x64 bfloat16 to float32 nn alpha": 1,
    "256x384x512 float8_e4m3fn nt row_scales": 1,
    "256x384x512 float8_e4m3fn nt block_scales 128x128": 1,
    "256x384x512 float8_e4m3fn nt block_scales 1x128": 1,
    "2x3x48x64 bfloat16 nt grouped": 1,
    "2x2x48x64 bfloat16 nt grouped": 1,
    "4x48x64x8 bfloat16 tn grouped": 1,
    "8x48x64 bfloat16 nt int8 weights": 1,
}


class NoKernels(TorchDispatchMode):
    """Not every PyTorch has a meta kernel for each of those either."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return blank(1) if "mm" in func.name() else func(*args, **kwargs or {})


def test_newer_calls_are_read_alike_from_a_trace_and_a_recording(tmp_path):
    with NoKernels(), torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        newer_calls()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    with NoKernels(), gemmery.record() as recorded:
        newer_calls()
    recorded.save(tmp_path / "saved")
    assert counts(read(tmp_path / "trace.json")) == NEWER_CALLS
    assert counts(recorded) == counts(read(tmp_path / "saved")) == NEWER_CALLS


def test_operators_that_hide_products_are_skipped_with_their_time(reading):
    def event(name, ts, dur, cat="cpu_op", **args):
        return {"name": name, "cat": cat, "ph": "X", "tid": 1, "ts": ts, "dur": dur, "args": args}

    operands = {"Input Dims": [[2, 3], [3, 4]], "Input type": ["float"] * 2}
    host = [
        event("engine::moe_forward", 0, 40),
        event("aten::mm", 1, 5, **operands),  # its router
        event("_C::marlin_gemm", 10, 10),
        event("engine::plain_gemm", 50, 20),
        event("aten::mm", 51, 5, **operands),
        event("_C::moe_align_block_size", 80, 20),
    ]
    gpu = [
        *(event("cudaLaunchKernel", ts, 1, "cuda_runtime", correlation=ts) for ts in (12, 52)),
        *(event("lib::gemm", 500, dur, "kernel", correlation=ts) for ts, dur in ((12, 9), (52, 1))),
    ]
    for events, share in ((host, "40.0% of the host"), (host + gpu, "90.0% of the GPU")):
        found = reading(events)
        assert counts(found) == {"2x4x3 float32 nn": 2}
        assert found.omissions == [f"Skipped 1 ({share}'s time): engine::moe_forward hides its GEMMs."]
        assert reading(found.as_json()).omissions == found.omissions


def test_a_recording_counts_operators_that_hide_products():
    @torch.library.custom_op("test_workloads::fused_experts", mutates_args=())
    def experts(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    with gemmery.record() as workload:
        experts(torch.ones(2, 2))
    assert workload.skipped == {"test_workloads::fused_experts hides its GEMMs": 1}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_recording_of_plain_pytorch_is_read_back(mode, tmp_path):
    with mode(), gemmery.record() as workload:
        program()
    workload.save(tmp_path / "saved")
    found = read(tmp_path / "saved")
    assert counts(workload) == PROGRAM and (found.rows, found.skipped) == (workload.rows, workload.skipped)


def test_recording_changes_no_result_and_sees_the_backward_pass():
    x, weight = torch.randn(8, 40, requires_grad=True), torch.randn(24, 40, requires_grad=True)
    with gemmery.record() as workload:
        y = F.linear(x, weight)
        y.sum().backward()
    assert torch.equal(y, F.linear(x, weight))
    assert {row.product.shape for row in workload.rows} == {"8x24x40", "8x40x24", "24x40x8"}


def test_a_compiled_function_is_recorded_and_still_compiles_afterwards():
    graphs, x = [], torch.randn(4, 4)
    square = torch.compile(lambda x: x @ x, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with gemmery.record() as workload:
        square(x)
    square(x)
    assert counts(workload) == {"4x4x4 float32 nn": 1} and len(graphs) == 1


def test_gemmerys_own_calls_are_recorded_whole():
    x, weight = torch.randn(2, 4, 40).half(), torch.randn(24, 40).half()
    with following(Plan(VENDOR, "")), gemmery.record() as workload:
        gemmery.gated_linear(x, weight, weight)
        gemmery.linear(x, weight, weight[:, 0], activation="relu", residual=x[..., :24])
        gemmery.gemv(weight, x[0, 0])
    assert counts(workload) == {
        "8x24x40 float16 nt gated silu": 1,
        "8x24x40 float16 nt bias relu residual": 1,
        "24x1x40 float16 nt": 1,
    }


def test_the_command_shows_shares_and_keeps_text_as_text(tmp_path, command):
    (tmp_path / "shapes").write_text('m,n,k,count,name\n2,2,2,3,"a|[b]"\n2,2,2,1,c\n1,2,2,2,d\n1,1,1,x\n')
    for flag, expected in (
        ("--markdown", r"2x2x2 a\|\[b\], c | bfloat16 nt | 4 |"),
        ("--json", '"share": 0.8'),
    ):
        _, out, _ = command("workload", tmp_path / "shapes", flag)
        assert expected in out and "count is not a whole number" in out


@pytest.mark.parametrize(
    "content, flags, message",
    [
        (TABLE, {"tokens": 1}, "are for a model"),
        (TABLE, {"convention": "fortran"}, "fuser"),
        ("rocblas-bench -m 2 -n 3 -k 4", {"convention": "blas"}, "is for a table"),
    ],
)
def test_a_flag_for_another_kind_of_file_is_refused(content, flags, message, reading):
    with pytest.raises(ValueError, match=message):
        reading(content, **flags)
