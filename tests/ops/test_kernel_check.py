"""`backend="auto"` takes the GPU kernels only where a check has found them right and faster.

The CPU stands in for a GPU, and Triton's interpreter runs the kernels. No test depends on a measured time.
"""

import json
import logging
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from helpers import FORMATS, LONG_TESTS
from kernel_cases import DEVICE, draw_call
from torch.autograd import forward_ad

from fastweights.cli import main
from fastweights.ops import memory_scan
from fastweights.ops.rules import DELTA
from fastweights.ops.triton import check as kernel_check
from fastweights.ops.triton import fit, trust
from fastweights.ops.triton.check import results
from fastweights.ops.triton.trust import RIVALS, Race, Verdict, kept_verdict

triton = pytest.importorskip("triton")
faulty_kernels = pytest.importorskip("faulty_kernels")
pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it needs the interpreter")

TESTS, CPU = Path(__file__).parent, torch.device("cpu")
LINEAR, DEEP = (32, 32), (32, 64, 32)
FASTER, SLOWER = Race(kernels=1, rival=2), Race(kernels=2, rival=1)
GOOD = dict(errors={"a case": {"y": 1e-5}}, seconds=dict.fromkeys(RIVALS, FASTER))
NO_MEMORY = dict(failure="out of memory", temporary=True)


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch, tuned_interpreter):
    monkeypatch.setenv("FASTWEIGHTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("FASTWEIGHTS_GPU_KERNELS", raising=False)
    monkeypatch.setattr("fastweights.ops.backends._is_on_gpu", lambda _: True)
    restart()
    yield
    restart()


@pytest.fixture
def child(monkeypatch):
    """In place of the child process: it finds `found`, and notes what it was `asked`."""
    fake = SimpleNamespace(found=GOOD, asked=[])

    def check(_, setup):
        fake.asked.append(setup)
        return Verdict(subject=setup, **fake.found)

    monkeypatch.setattr(trust, "check_in_child", check)
    return fake


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that run."""
    names, kernel = [], triton.runtime.interpreter.InterpretedFunction
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda f, *a, **k: names.append(f.fn.__name__) or run(f, *a, **k))
    return names


def setup_of(sizes=LINEAR, dtype="float32"):
    return trust.setup_of(CPU, sizes, dtype)


def auto_takes(time=5, sizes=LINEAR, dtype=torch.float32):
    call = draw_call(sizes, dtype, time)
    tokens = fit.Tokens(*(call[name] for name in fit.Tokens._fields))
    return trust.auto_takes(tokens, call["state"], fit.Update(DELTA, "initial", 64))


def restart():
    """What a new process remembers."""
    trust._taken_for.cache_clear()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


# The check


def check():
    return kernel_check.Check.on(CPU, setup_of()).verdict()


@pytest.mark.slow
def test_the_command_checks_in_a_child_and_auto_follows_its_verdict(capsys, monkeypatch):
    monkeypatch.setattr(fit, "KERNEL_SIZES", [LINEAR])  # As at heads of 128, only depth 1 has kernels.
    assert main(["bench", "--check", "--width", "64", "--heads", "2"]) == 0
    report, setup = capsys.readouterr().out, setup_of()
    verdict = kept_verdict(setup)
    assert verdict.right and list(verdict.seconds) == list(RIVALS)
    inputs = ["q", "k", "v", "lr", "log_momentum", "log_retention", "weights 0", "initial_weights 0"]
    for name in ["y", "weights 0", "momentum 0", *(f"d {name}" for name in inputs)]:
        assert 0 < verdict.errors["padding and resets"][name] < 1e-3 and f"\n{name}  " in report
    assert f"Verdict: {verdict}\nKept in {setup.file}\n" in report and "forward and backward  " in report
    assert "Not checked" in report and "not 32→64→32" in report
    monkeypatch.delattr(trust, "check_in_child")
    assert auto_takes() == ("scans" in verdict.taken_for)


@pytest.mark.skipif(not LONG_TESTS, reason="minutes in the interpreter; set FASTWEIGHTS_LONG_TESTS=1")
@pytest.mark.parametrize("sizes", [LINEAR, DEEP], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_right_kernels_pass_at_the_length_that_a_gpu_gets(sizes, dtype):
    errors = kernel_check.Check(CPU, setup_of(sizes, dtype), batch=2, heads=1).errors()
    worst = Verdict(subject=setup_of(sizes, dtype), errors=errors).worst()
    assert worst[0] < trust.TOLERANCE[dtype] / 2, worst


def test_each_row_is_held_to_its_own_exact_results():
    errors = kernel_check.row_errors(draw_call(LINEAR, torch.float32, 5, "ragged", batch=2))
    assert max(errors.values()) < 1e-3


def test_a_wrong_gradient_is_found_and_auto_avoids_it(monkeypatch, launches, caplog):
    monkeypatch.setattr(*faulty_kernels.WRONG_GRADIENT)
    monkeypatch.setattr(trust, "check_in_child", lambda *_: check())
    assert not auto_takes() and not auto_takes(time=1)
    verdict = kept_verdict(setup_of())
    assert verdict.errors["decay to zero"]["y"] < 1e-4 and not verdict.seconds
    (line,) = warnings(caplog)
    assert "are wrong" in line and ": d " in line and line.endswith('"auto" does not take them')
    launches.clear()
    results(draw_call(LINEAR, torch.float32, 5), "auto")
    assert not launches


def test_a_wrong_decoding_step_is_found(monkeypatch):
    monkeypatch.setattr(*faulty_kernels.WRONG_STEP)
    verdict = check()
    assert not verdict.right and verdict.worst()[1] == "decoding"


def test_one_token_of_nan_is_found_and_survives_the_file(monkeypatch):
    monkeypatch.setattr(*faulty_kernels.NAN)
    errors = kernel_check.row_errors(draw_call(LINEAR, torch.float32, 5, batch=2), gradients=False)
    assert errors["y"] == math.inf and errors["weights 0"] < 1e-4
    verdict = Verdict(subject=setup_of(), **GOOD | dict(errors={"a case": errors}))
    assert Verdict.model_validate_json(verdict.model_dump_json()) == verdict and not verdict.taken_for


def test_results_that_do_not_repeat_are_a_failure(monkeypatch):
    from fastweights.ops.triton import passes

    def racing(*arguments, forward=passes.forward, runs=count()):  # noqa: B008
        y, *rest = forward(*arguments)
        return y * (1 + 1e-6 * next(runs)), *rest

    monkeypatch.setattr(passes, "forward", racing)
    monkeypatch.setattr(kernel_check.Check, "errors", lambda _: GOOD["errors"])
    assert check().failure == "two runs of one call differ in y"


def test_each_time_is_its_own_backends(monkeypatch, launches):
    def seconds_of(step):
        launches.clear()
        step()
        return len(launches) or 0.5

    monkeypatch.setattr(kernel_check, "seconds_of", seconds_of)
    races = kernel_check.Check.on(CPU, setup_of()).race
    assert [races(use) for use in RIVALS] == [Race(kernels=count, rival=0.5) for count in (4, 9, 1)]


@pytest.mark.parametrize(
    ("error", "temporary"),
    [
        (torch.OutOfMemoryError("Tried to allocate"), True),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (OSError("No space left on device"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (triton.OutOfResources(131072, 101376, "shared memory"), False),
    ],
)
def test_an_error_in_the_check_is_a_verdict(error, temporary, tmp_path, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(kernel_check.Check, "verdict", fail)
    monkeypatch.setattr(kernel_check.faulthandler, "dump_traceback_later", lambda *_, **__: None)
    kernel_check.main(str(answer := tmp_path / "answer"), "cpu", setup_of().model_dump_json())
    verdict = Verdict.model_validate_json(answer.read_text())
    assert verdict.failure and verdict.temporary == temporary


# The child process


@pytest.mark.slow
def test_under_torchrun_one_child_crashes_and_every_rank_goes_on(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    command = [*torchrun, "--local-addr", "127.0.0.1", TESTS / "kernel_worker.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    (line,) = (line for line in run.stderr.splitlines() if "fastweights" in line)
    assert "failed (the child process ended with SIGSEGV" in line
    assert not kept_verdict(setup_of()).temporary
    (variables,) = map(json.loads, (tmp_path / "children.jsonl").read_text().splitlines())
    assert "TRITON_INTERPRET" in variables
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID"} & set(variables)


@pytest.mark.parametrize(
    ("program", "failure", "temporary"),
    [
        ("start(); time.sleep(600)", "no answer in 0.5 s", True),
        ("start(); os.kill(os.getpid(), 9)", "SIGKILL", True),
        ("sys.exit('no C compiler')", "status 1: no C compiler", True),
        ("start(); sys.exit('LLVM ERROR')", "status 1: LLVM ERROR", False),
        ("start()", "validation error", True),
    ],
)
def test_the_kernels_are_blamed_only_for_what_they_can_cause(
    program, failure, temporary, tmp_path, monkeypatch
):
    opening = "import os, pathlib, sys, time\nstart = pathlib.Path(sys.argv[1]).touch\n"
    (tmp_path / "failing.py").write_text(opening + program)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(trust, "_PROGRAM", "failing")
    if "sleep" in program:
        monkeypatch.setattr(trust, "TIMEOUT_SECONDS", 0.5)
    verdict = trust.check_in_child(CPU, setup_of())
    assert failure in verdict.failure and verdict.temporary == temporary


def test_a_child_that_finds_another_gpu_or_other_code_checks_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_check.faulthandler, "dump_traceback_later", lambda *_, **__: None)
    other = setup_of().model_copy(update=dict(gpu="Another"))
    with pytest.raises(SystemExit, match="another GPU"):
        kernel_check.main(str(tmp_path / "answer"), "cpu", other.model_dump_json())
    assert not (tmp_path / "answer").exists()


# What "auto" does with a verdict


@pytest.mark.parametrize(
    ("slower", "scans", "steps"),
    [
        (None, True, True),
        ("forward", False, True),
        ("forward and backward", False, True),
        ("decoding", True, False),
    ],
)
def test_auto_takes_the_kernels_where_they_are_faster(slower, scans, steps, child, launches):
    child.found = GOOD | dict(seconds={use: SLOWER if use == slower else FASTER for use in RIVALS})
    for time in (5, 1):
        memory_scan(**draw_call(LINEAR, torch.float32, time))
    assert ("write_linear" in launches, "decode" in launches) == (scans, steps)


def test_a_verdict_is_reached_and_said_once(child, caplog, monkeypatch):
    assert auto_takes()
    restart()
    assert auto_takes()
    monkeypatch.delattr(trust, "find_verdict")  # Later calls look at no file.
    assert auto_takes() and auto_takes(time=1)
    (line,) = warnings(caplog)
    assert len(child.asked) == 1 and "32→32 in float32" in line and line.endswith("for scans and decoding")


def test_a_verdict_holds_only_for_its_setup(child, monkeypatch, tmp_path):
    assert auto_takes() and auto_takes(sizes=DEEP) and auto_takes(dtype=torch.bfloat16)
    assert auto_takes(dtype=torch.float16)  # It runs as float32.
    (tmp_path / "kernel.py").write_text("another kernel")
    for change in [
        (fit, "INTERPRETER", fit.Chip("Another", "none", 1)),
        (torch, "__version__", "9"),
        (triton, "__version__", "9"),
        (trust, "_SOURCE", tmp_path),
    ]:
        with monkeypatch.context() as changed:
            changed.setattr(*change)
            restart()
            auto_takes()
    assert len(set(child.asked)) == len(child.asked) == 7


def test_a_temporary_failure_lasts_for_one_process(child, caplog):
    child.found = NO_MEMORY
    assert not auto_takes()
    child.found = GOOD
    assert not auto_takes() and "bench --check" in warnings(caplog)[0]
    restart()
    assert auto_takes()


def test_a_temporary_failure_replaces_no_verdict(child, capsys):
    assert auto_takes()
    child.found = NO_MEMORY
    assert main(["bench", "--check", "--width", "32", "--heads", "1"]) == 1
    assert capsys.readouterr().out.count("Not kept") == 2 and kept_verdict(setup_of()).right


@pytest.mark.parametrize("found", [GOOD, NO_MEMORY], ids=["right", "temporary"])
def test_those_who_ask_at_once_share_one_check(found, child, monkeypatch):
    child.found, all_asked = found, threading.Barrier(3, timeout=60)

    def lock(*arguments, **options):
        all_asked.wait()
        return FileLock(*arguments, **options)

    monkeypatch.setattr(trust, "FileLock", lock)
    with ThreadPoolExecutor(3) as pool:
        findings = list(pool.map(lambda _: trust.find_verdict(CPU, setup_of()), range(3)))
    assert len(child.asked) == sum(finding.news for finding in findings) == 1
    assert all(finding.verdict == findings[0].verdict for finding in findings)


def test_a_lock_that_is_never_released_only_delays_a_call(child, monkeypatch, caplog):
    monkeypatch.setattr(trust, "_LOCK_SECONDS", 0)
    with FileLock(setup_of().file.with_suffix(".lock")):
        assert not auto_takes()
    assert "another process holds" in warnings(caplog)[0] and not child.asked


def test_a_cache_that_cannot_be_written_costs_only_another_check(child, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert auto_takes() and auto_takes() and len(child.asked) == 1
    assert "not kept" in warnings(caplog)[0] and "FASTWEIGHTS_CACHE" in warnings(caplog)[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: text.replace('"format_version": 1', '"format_version": 2'),
        lambda text: text.replace('"kernels": 1', '"kernels": -1'),
        lambda text: text.replace("float32", "bfloat16"),
    ],
)
def test_a_file_that_cannot_be_used_is_replaced(damage, child):
    assert auto_takes()
    file = setup_of().file
    file.write_text(damage(file.read_text()))
    restart()
    assert auto_takes() and len(child.asked) == 2 and kept_verdict(setup_of())


def test_a_verdict_of_the_first_format_is_read_and_written_alike():
    text = (FORMATS / "v1" / "kernel-verdict.json").read_text("utf-8")
    verdict = Verdict.model_validate_json(text)
    assert verdict.subject.sizes == LINEAR and verdict.right and "scans" not in verdict.taken_for
    assert "scans" in verdict.model_copy(update=dict(seconds=GOOD["seconds"])).taken_for
    assert json.loads(verdict.model_dump_json()) == json.loads(text)


@pytest.mark.parametrize(("setting", "taken"), [("trust", True), ("never", False)])
def test_the_setting_skips_the_check(setting, taken, child, monkeypatch):
    monkeypatch.setenv("FASTWEIGHTS_GPU_KERNELS", setting)
    assert auto_takes() == taken and not auto_takes(sizes=(48, 48)) and not child.asked


def test_a_misspelt_setting_is_refused(monkeypatch):
    monkeypatch.setenv("FASTWEIGHTS_GPU_KERNELS", "0")
    with pytest.raises(ValueError, match="one of check, trust, never"):
        auto_takes()


def test_a_single_token_keeps_its_derivatives(child, launches):
    call = draw_call(LINEAR, torch.float32, 1)
    results(call, "auto")
    torch.func.grad(lambda v: memory_scan(**call | dict(v=v))[0].sum())(call["v"])
    with forward_ad.dual_level():
        y, _ = memory_scan(**call | dict(v=forward_ad.make_dual(call["v"], call["q"])))
        assert forward_ad.unpack_dual(y).tangent.any()
    assert not launches


@pytest.mark.parametrize(
    ("sizes", "found", "taken"), [(LINEAR, GOOD, True), (LINEAR, NO_MEMORY, False), ((48, 48), GOOD, False)]
)
@pytest.mark.slow
def test_the_first_call_may_be_compiled(sizes, found, taken, child, launches):
    torch.compiler.reset()
    child.found = found
    compiled = torch.compile(memory_scan, fullgraph=True, dynamic=True, backend="eager")
    for time in (5, 9):
        call = draw_call(sizes, torch.float32, time)
        expected = memory_scan(**call, backend="chunked")[0]
        torch.testing.assert_close(compiled(**call)[0], expected, rtol=0, atol=1e-4)
    assert bool(launches) == taken and len(child.asked) == (sizes == LINEAR)


# Which GPUs


@pytest.mark.parametrize(
    ("name", "major", "minor", "hip", "reason"),
    [
        ("Tesla T4", 7, 5, None, "sm_80 or later, and Tesla T4 is sm_75"),
        ("MI300X", 9, 4, "7.0", "not for MI300X (gfx942)"),
        ("A100", 8, 0, None, None),
        ("B200", 10, 0, None, None),
    ],
)
def test_a_gpu_that_cannot_run_the_kernels_is_declined_by_name(name, major, minor, hip, reason, monkeypatch):
    gpu = SimpleNamespace(
        name=name, major=major, minor=minor, gcnArchName="gfx942:xnack-", multi_processor_count=1
    )
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {1: gpu}.get)
    monkeypatch.setattr(fit, "_describe_gpu", fit._describe_gpu.__wrapped__)
    found = fit.device_misfit(torch.device("cuda:1"))
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("architecture", "declined"),
    [("sm_80", True), ("sm_86", True), ("sm_90", False), ("sm_100", False), ("sm_120", True)],
)
def test_the_largest_build_is_declined_by_name_where_it_spills(
    architecture, declined, child, refused, monkeypatch
):
    monkeypatch.setattr(fit, "INTERPRETER", fit.Chip("A GPU", architecture, 1))
    assert auto_takes(sizes=(128, 128)) != declined and len(child.asked) == (not declined)
    assert auto_takes(sizes=(128, 128), dtype=torch.bfloat16) and auto_takes(sizes=(64, 128, 64))
    if declined:
        with pytest.raises(ValueError, match=rf"only in bfloat16 on A GPU \({architecture}\)"):
            memory_scan(**draw_call((128, 128), torch.float32, 5), backend="triton")
        refused(["bench", "--check", "--width", "128", "--heads", "1"], architecture)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--lengths", "64"], "does not use --lengths"),
        (["--width", "48", "--heads", "1"], "not 48→48"),
        (["--dtype", "bfloat16"], "interpreter rounds"),
    ],
)
def test_the_command_refuses_what_it_cannot_check(options, phrase, refused):
    refused(["bench", "--check", *options], phrase)


def test_the_command_says_when_there_is_no_gpu(refused, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    refused(["bench", "--check"], "sees no GPU")
