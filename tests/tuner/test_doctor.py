from moetune.tuner.doctor import doctor


def test_a_working_backend_is_shown_with_its_devices_and_a_time(machine):
    system, simulated = doctor(machine(2), ["simulated"])

    assert "2 GPUs visible" in system.summary
    assert "CUDA_VISIBLE_DEVICES=0,1" in system.details
    assert simulated.works
    assert "GPU 1: Simulated GPU (sim), 1 GiB free, simulator=1" in str(simulated)
    assert "166.0 us" in str(simulated)


def test_a_broken_backend_differs_from_an_absent_one(machine, monkeypatch):
    monkeypatch.setenv("MOETUNE_SIMULATED", '{"faults": {"default": "wrong"}}')
    _, broken = doctor(machine(1), ["simulated"])
    _, absent = doctor(machine(0), ["simulated"])

    assert (broken.works, absent.works) == (False, None)
    assert "is wrong: relative error 100%" in str(broken)
    assert str(absent) == "simulated: not available: no GPU is visible"
