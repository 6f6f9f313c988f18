import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def test_waiters_go_in_order_and_before_a_holder_that_asks_again(tmp_path):
    program, native = tmp_path / "ticket_lock", HERE.parents[1] / "native"
    flags = ["-std=c++20", "-pthread", "-fno-access-control", f"-I{native}"]
    subprocess.run(["c++", *flags, HERE / "ticket_lock.cpp", "-o", program], check=True)
    order = subprocess.check_output([program], text=True, timeout=60)
    assert order == "holder 0 1 2 3 4 5 6 7 holder"
