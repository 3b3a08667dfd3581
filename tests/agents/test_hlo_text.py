from spanbench.agents.jax.hlo_text import describe_instructions

HLO = """
%fused (a: f32[4]) -> f32[1] {
  %c.0 = f32[4]{0} convolution(%a, %a), metadata={op_name="jit(f)/stage/one/conv_general_dilated"}
  %c.1 = f32[4]{0} convolution(%c.0, %a), metadata={op_name="jit(f)/stage/two/conv_general_dilated"}
  ROOT %r = f32[1]{0} reduce(%c.1), metadata={op_name="jit(f)/pool/reduce_sum"}
}
ENTRY %main (x: f32[4]) -> f32[2] {
  %big = f32[1]{0} fusion(%x), calls=%fused, metadata={op_name="jit(f)/pool/reduce_sum"}
  %dot.1 = f32[2]{0} dot(%big, %w)
  ROOT %out = f32[2]{0} add(%b, %dot.1), metadata={op_name="jit(f)/head/add"}
}
"""


def test_products_decide_whose_time_a_fusion_is():
    described = describe_instructions(HLO)
    assert described["big"][:2] == ("conv_general_dilated", ("stage",))
    assert described["dot.1"][:2] == ("dot", ("head",))
    assert described["out"][:2] == ("add", ("head",))


def test_a_gpus_library_calls_are_counted_without_their_scratch_memory():
    hlo = """
ENTRY %main (x: f16[8,4]) -> f16[8,6] {
  %x = f16[8,4]{1,0} parameter(0)
  %w = f16[4,6]{1,0} parameter(1)
  %gemm = (f16[8,6]{1,0}, s8[4096]{0}) custom-call(%x, %w), custom_call_target="__cublas$gemm", \
backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}
  ROOT %own = f16[8,4]{1,0} custom-call(%x), custom_call_target="mine"
}
"""
    found = {name: dict(each[2]) for name, each in describe_instructions(hlo).items()}
    assert (found["gemm"]["op.flops"], found["gemm"]["op.dtype"]) == (2 * 8 * 4 * 6, "float16")
    assert found["gemm"]["op.bytes"] == 2 * (32 + 24 + 48)
    assert "op.bytes" not in found["own"]
