import errno

import c_library
import cffi
import pytest

import hca_emu as hca


def test_a_message_lands_on_a_parked_tasks_stack(fabric, hosts, library):
    def dig(depth):
        return fabric.sleep(1) if not depth else list(map(dig, [depth - 1]))

    receiver = hosts[1].spawn(library.receive_on_the_stack, 1)
    fabric.spawn(dig, 50).join()
    assert hosts[0].run(library.send_number, 0, 42) == hca.WCStatus.SUCCESS
    assert receiver.join() == 42


def test_cffi_reaches_the_fabric_too(hosts, source):
    ffi = cffi.FFI()
    ffi.cdef("int receive_on_the_stack(int); int send_number(int, int);")
    library = ffi.dlopen(c_library.build(source))
    hosts[0].spawn(library.send_number, 0, 7)
    assert hosts[1].run(library.receive_on_the_stack, 1) == 7


def test_a_freed_region_keeps_its_pages_and_its_use_is_found(fabric, hosts, library):
    assert hosts[0].run(library.read_a_freed_region, 0) == 42
    assert [finding.name for finding in fabric.findings] == ["region-unmapped"]
    fabric.findings.clear()


def test_memory_that_forbids_access_fails_the_request_and_not_the_interpreter(hosts, library):
    sender = hosts[0].spawn(library.send_number, 0, 1)
    assert hosts[1].run(library.receive_into_protected_memory, 1) == hca.WCStatus.LOC_PROT_ERR
    assert sender.join() == hca.WCStatus.REM_OP_ERR


def test_a_channel_that_does_not_block_lets_time_pass_and_destruction_waits_for_the_ack(fabric, hosts, library):
    hosts[0].spawn(library.send_number, 0, 1)
    assert hosts[1].run(library.receive_without_blocking, 1) > 1
    fabric.call_later(5, library.acknowledge, 1)
    assert hosts[1].run(library.destroy_queues, 1) == 0
    assert 5 <= fabric.now < 5.1


def test_an_event_that_is_never_acknowledged_is_a_deadlock(hosts, library):
    hosts[0].spawn(library.send_number, 0, 1)
    hosts[1].run(library.receive_without_blocking, 1)
    with pytest.raises(hca.Deadlock, match="to be acknowledged"):
        hosts[1].run(library.destroy_queues, 1)


def test_retrying_a_full_send_queue_lets_the_poller_run(fabric, hosts, library):
    tasks = [hosts[0].spawn(work, 0, 500) for work in (library.write_many, library.reap)]
    fabric.run()
    assert all(task.done for task in tasks)
    assert library.poll_once(0) == 0


def test_a_library_that_keeps_objects_past_their_fabric_gets_errors(fabric, hosts, library):
    fabric.close()
    assert library.poll_once(0) == -errno.EINVAL
    assert library.destroy_queues(0) == 0


def test_a_library_that_exits_when_its_task_is_cancelled_ends_only_that_task(fabric, hosts, library):
    task = hosts[0].spawn(library.exit_when_a_poll_fails, 0)
    fabric.sleep(0.001)
    task.cancel()
    assert task.join() is None


@pytest.mark.parametrize(
    ("how", "message"),
    [(1, r"failed assert\(how != 1\) at .*library.c:\d+"), (2, "called abort"), (3, r"exit\(3\)"), (4, r"exit\(4\)")],
)
def test_ending_the_process_fails_the_task(hosts, library, how, message):
    with pytest.raises(RuntimeError, match=message):
        hosts[0].run(library.end_the_process, how)
    assert hosts[0].run(library.end_the_process, 0) is None
    assert hosts[0].run(library.poll_once, 0) == 0
