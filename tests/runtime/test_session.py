import signal
import threading
import time

import numpy as np
import pytest

from graphs import model
from workbench.models.source import open_source
from workbench.runtime.options import Runtime
from workbench.runtime.session import Buffer, Session, choose_device
from workbench.runtime.threads import for_each

ADD = model("(float[n] x, float[m] z) => (float[n] y, float[n] w) { y = Add(x, z) w = Neg(x) }").SerializeToString()


def test_cuda_is_real_or_refused(capfd):
    if choose_device("auto") == "cpu":
        with pytest.raises(RuntimeError, match=r"pip install.*cuda"):
            Runtime.choose(device="cuda")
    with pytest.raises(RuntimeError, match="cuda:99"):
        Runtime.choose(device="cuda:99")
    assert capfd.readouterr() == ("", "")


def test_errors_are_no_raw_dump(capfd):
    with pytest.raises(ValueError, match=r"could not run.*Add node.*broadcast") as caught:
        Session(ADD, Runtime()).run({"x": np.zeros(2, "f"), "z": np.zeros(3, "f")})
    assert "onnxruntime::" not in str(caught.value) and ".h:" not in str(caught.value)
    assert capfd.readouterr().err == ""


def test_binding_keeps_buffers_on_the_device():
    runtime = Runtime.choose()
    binding, total = Session(ADD, runtime).binding(), Buffer(np.zeros(2, "f"), runtime)
    binding.feed({"x": np.float32([1, 2]), "z": Buffer(np.float32([10, 20]), runtime)})
    binding.write_to({"y": total})
    assert binding.run(["w"])[0].tolist() == [-1, -2]
    assert total.read().tolist() == [11, 22]


def test_an_error_in_one_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        for_each(lambda job: 1 / (job - 50), range(100), 3)


@pytest.mark.parametrize("source", ["missing.onnx", "./no/such/folder", ""])
def test_a_missing_path_is_not_sought_on_the_hub(source):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        open_source(source)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="sends a POSIX signal")
def test_no_job_outlives_an_interrupt():
    main, both, finished = threading.get_ident(), threading.Barrier(2), []

    def work(job):
        both.wait()
        if threading.get_ident() != main:
            time.sleep(0.05)  # the caller has run out of jobs, and is waiting
            signal.pthread_kill(main, signal.SIGINT)
            time.sleep(0.05)
            finished.append(job)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        for_each(work, [0, 1], 2)
    signal.signal(signal.SIGINT, before)
    assert len(finished) == 1
