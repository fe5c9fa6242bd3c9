"""What a good kernel looks like without a GPU."""

from importlib.util import find_spec


def assert_efficient(kernel, args, wide=True):
    profile = kernel.predict(*args)
    assert profile.global_efficiency >= 0.9
    assert profile.bank_conflicts == 0
    if wide:
        assert any(each.bytes_per_thread == 16 for each in profile.accesses if each.scope == "global")
    if find_spec("cuda"):
        compiled = kernel.compile()
        assert compiled.spill_bytes == compiled.local_bytes == 0
        assert (
            not wide or ".v4." in compiled.ptx or "cp.async.cg" in compiled.ptx or ".v2.b64" in compiled.ptx
        )
