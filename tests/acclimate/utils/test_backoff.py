from acclimate.utils.backoff import Backoff


def test_delay_doubles_up_to_the_maximum_and_resets():
    backoff = Backoff(0.5, 3)
    assert [backoff.increase_delay() for _ in range(5)] == [0.5, 1, 2, 3, 3]
    backoff.reset_delay()
    assert backoff.increase_delay() == 0.5


def test_retry_is_due_at_first_and_after_each_delay():
    backoff = Backoff(1, 60)
    attempt_times_s = []
    for now_s in range(20):
        if backoff.is_due(now_s):
            attempt_times_s.append(now_s)
            backoff.schedule_retry(now_s)
    assert attempt_times_s == [0, 1, 3, 7, 15]
