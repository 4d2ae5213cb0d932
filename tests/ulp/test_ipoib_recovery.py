import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ipoib_hosts import MODES, assert_nothing_is_held, interfaces, ping_all, ready

import hca_emu as hca
from hca_emu.ulp import ipoib

both_modes = pytest.mark.parametrize("mode", MODES)
ARP_AGE = 35  # a peer's new LID is noticed by then


@both_modes
def test_a_late_sm(fabric, mode):
    fabric.sm.start(after=45)
    group = interfaces(fabric, mode=mode)
    with pytest.raises(hca.Timeout, match="is INIT"):
        group[0].ping(group[1].ip, timeout=40)
    ping_all(group)
    assert 45 < fabric.now < 46


@both_modes
def test_a_link_flap(fabric, mode):
    near, far = group = ready(fabric, mode=mode)
    near.host.link.down()
    with pytest.raises(hca.Timeout):
        far.ping(near.ip, timeout=5)
    assert (near.carrier, far.carrier) == (False, True)
    near.host.link.up()
    ping_all(group)
    assert (near.stats.carrier_changes, near.qp.state) == (3, hca.QPState.RTS)


@both_modes
def test_an_sm_restart_is_a_light_flush(fabric, mode):
    near, far = group = ready(fabric, mode=mode)
    fabric.sm.restart(after=10)
    ping_all(group, timeout=1)
    asked = fabric.sa.queries.total()
    fabric.sleep(60)
    ping_all(group, timeout=1)
    assert set(fabric.sa.groups.members(hca.sa.broadcast_mgid())) == {near.port, far.port}
    assert (near.stats.carrier_changes, fabric.sa.queries.total() - asked) == (1, 4)


@both_modes
@pytest.mark.parametrize("change", [lambda sm, host: sm.set_lid(host, 99), lambda sm, host: sm.reassign_lids()])
def test_a_lid_change(fabric, mode, change):
    near, far = group = ready(fabric, mode=mode)
    old = far.port.lid
    change(fabric.sm, far.host)
    fabric.sleep(1)
    ping_all(group, timeout=ARP_AGE)
    assert near.paths[far.port.gid].record.dlid == far.port.lid != old


@both_modes
def test_a_pkey_change(fabric, mode):
    near, _ = group = ready(fabric, mode=mode)
    near.port.set_pkeys([0xFFFF, 0x8001])
    fabric.sleep(1)
    assert near.stats.carrier_changes == 1
    near.port.set_pkeys([0x8001])
    fabric.sleep(1)
    assert (near.carrier, near.qp.state) == (False, hca.QPState.RESET)
    near.port.set_pkeys([0x8001, 0xFFFF])
    ping_all(group)
    assert near.qp.query().pkey_index == 1


@both_modes
@pytest.mark.parametrize("seed", range(5))
def test_a_fifth_of_all_mads_lost(mode, seed):
    with hca.Fabric(seed=seed) as fabric:
        loss = fabric.faults.drop(mad=True, chance=0.2)
        group = interfaces(fabric, 3, mode=mode)
        ping_all(group, timeout=60)
        fabric.sm.restart()
        fabric.sleep(1)
        ping_all(group, timeout=60)
        assert loss.fired


@both_modes
def test_a_failed_qp_is_restarted_and_a_failed_device_ends_the_carrier(fabric, mode):
    near, _ = group = ready(fabric, mode=mode)
    fabric.faults.event("QP_FATAL", near.qp)
    fabric.sleep(0.5)
    assert (near.carrier, "restarting its QP" in near.host.log) == (False, True)
    ping_all(group)
    near.device.remove()
    fabric.run_until_idle()
    assert not near.carrier
    near.close()
    assert near.context.closed


def test_the_driver_of_2005_misses_a_restart_that_only_asks_it_to_reregister(fabric):
    near, far = group = ready(fabric, behaviour=ipoib.LINUX_2005)
    fabric.sm.restart()
    fabric.sleep(60)
    assert (near.carrier, fabric.sa.groups.members(hca.sa.broadcast_mgid())) == (True, {})
    for interface in (near, far):
        interface.down()
        interface.up()
    ping_all(group)


def test_the_driver_of_2005_polls_for_its_pkey(fabric):
    (interface,) = interfaces(fabric, 1, pkey=0x8001, behaviour=ipoib.LINUX_2005)
    fabric.call_later(2.5, interface.port.set_pkeys, [0xFFFF, 0x8001])
    interface.wait_carrier()
    assert round(fabric.now, 1) == 3


def test_a_slow_leave_does_not_undo_the_next_join(fabric):
    near, _ = group = ready(fabric)
    fabric.sa.slow(0.7)
    near.down()
    fabric.sleep(0.1)
    fabric.sa.slow(0)
    near.up()
    fabric.sleep(60)
    ping_all(group)
    assert near.port in fabric.sa.groups.members(hca.sa.broadcast_mgid())


def lose_mads(fabric, interface):
    fabric.faults.drop(mad=True, chance=0.2, optional=True)


def move_lid(fabric, interface):
    fabric.sm.set_lid(interface.host, 100 + round(fabric.now * 1000) % 9000)


DISTURBANCES = {
    "link down": lambda fabric, interface: interface.host.link.down(),
    "link up": lambda fabric, interface: interface.host.link.up(),
    "sm stop": lambda fabric, interface: fabric.sm.stop(),
    "sm restart": lambda fabric, interface: fabric.sm.restart(),
    "sm moves": lambda fabric, interface: fabric.sm.restart(port=interface.port, reassign_lids=True),
    "new lid": move_lid,
    "new lids": lambda fabric, interface: fabric.sm.reassign_lids(),
    "reregister": lambda fabric, interface: fabric.sm.reregister(),
    "partition shrinks": lambda fabric, interface: fabric.sm.set_partition(0x8001, full=[interface.host]),
    "partition goes": lambda fabric, interface: fabric.sm.remove_partition(0x8001),
    "partition comes": lambda fabric, interface: fabric.sm.set_partition(0x8002, full=[interface.host]),
    "mad loss": lose_mads,
    "slow sa": lambda fabric, interface: fabric.sa.slow(0.7),
    "ifdown": lambda fabric, interface: interface.down(),
    "ifup": lambda fabric, interface: interface.up(),
}
STEPS = st.tuples(st.sampled_from(list(DISTURBANCES)), st.integers(0, 5), st.sampled_from([0, 2e-6, 1e-4, 0.5, 4, 20]))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(STEPS, min_size=1, max_size=10), st.sampled_from(MODES), st.sampled_from([0, 3]), st.integers(0, 99))
def test_once_disturbances_stop_everything_recovers_and_nothing_has_leaked(steps, mode, sm_delay, seed):
    with hca.Fabric(seed=seed) as fabric:
        if sm_delay:
            fabric.sm.start(after=sm_delay)
        parents = interfaces(fabric, 3, mode=mode)
        hosts = [parent.host for parent in parents]
        fabric.sm.set_partition(0x8001, full=hosts)
        children = [parent.add_child(0x8001, f"10.1.0.{n}") for n, parent in enumerate(parents, 1)]
        for child in children:
            child.up()
        everyone, sockets = parents + children, [interface.udp(9) for interface in parents + children]

        for name, place, pause in steps:
            for number, socket in enumerate(sockets):
                with contextlib.suppress(hca.Refusal):
                    socket.sendto(b"traffic", (f"10.{number // 3}.0.{(number + 1) % 3 + 1}", 9))
            fabric.sleep(pause)
            with contextlib.suppress(hca.Refusal):
                DISTURBANCES[name](fabric, everyone[place])

        fabric.faults.clear()
        fabric.sa.slow(0)
        for interface in everyone:
            interface.host.link.up()
            interface.up()
        fabric.sm.set_partition(0x8001, full=hosts)
        if not fabric.sm.on_its_way:
            fabric.sm.start()
        fabric.sleep(25)  # the longest backoff, and the join before it

        assert all(interface.carrier for interface in everyone)
        for group in (parents, children):
            ping_all(group, timeout=120)
        for interface in everyone:
            held = interface.context.resources
            handles = sum(isinstance(thing, hca.AddressHandle) for thing in held)
            qps = sum(isinstance(thing, hca.QueuePair) for thing in held)
            assert (handles, qps) == (3, 5 if mode == "connected" else 1)
        for parent in parents:
            parent.close()
        assert_nothing_is_held(fabric)
