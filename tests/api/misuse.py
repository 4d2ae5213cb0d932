"""Calls whatever is public, on whatever it can reach, with whatever it has. Only a crash or a hang is a failure.

Run it by hand for longer: python tests/api/misuse.py EXAMPLES SEED. MISUSE_VERBOSE=1 names each call.
"""

import contextlib
import enum
import faulthandler
import functools
import gc
import inspect
import os
import signal
import sys
import tempfile
import threading
from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import hca_emu as hca

NUMBERS = [0, 1, 2, 3, 7, 8, 64, 255, 256, 4096, 0xC001, 2**16, 2**24, 2**31, 2**32, 2**63, 2**64 - 1, 2**64, 10**30]
NUMBERS += [-1, -(2**31), -(2**63) - 1]
JUNK = [None, True, "", "x", b"", b"\xff" * 16, 0.5, float("nan"), float("inf"), (), [0], [2**64], {}, object(), print]
ENUMS = [member for kind in (hca.QPType, hca.QPState, hca.Opcode, hca.Access, hca.MTU) for member in kind]
KEYWORDS = sorted(hca.verbs.QPChanges.__annotations__)
# Attributes that lead to the machinery under the public objects, and methods that only the machinery calls.
INTERNAL = {"engine", "scheduler", "stack", "driver", "pools", "abandon", "device_failed", "modify_struct"}
OUTCOMES = Counter()
signal.signal(signal.SIGVTALRM, signal.default_int_handler)


def populate(fabric):
    """One of everything, with requests in flight."""
    things = [fabric]
    for profile in ("generic", "mlx5", "mthca"):
        host = fabric.add_host(profile=profile)
        ctx = host.open()
        pd, channel = ctx.alloc_pd(), ctx.create_comp_channel()
        cq, mr = ctx.create_cq(16, channel=channel), pd.reg_mr(4096, hca.Access.ALL | hca.Access.MW_BIND)
        srq, ah, mapping = pd.create_srq(4), pd.create_ah(host.port.lid), host.dma_map(bytearray(8192))
        qps = [pd.create_qp(hca.QPType.RC, send_cq=cq, srq=shared) for shared in (None, srq)]
        ud = pd.create_qp(hca.QPType.UD, send_cq=cq)
        fabric.connect(*qps)
        fabric.connect(ud, pd.create_qp(hca.QPType.UD, send_cq=cq))
        srq.post_recv(mr)
        qps[0].post_send(mr[:8])
        qps[1].post_write(mr, mr.remote())
        things += [host, host.device, host.port, host.link, host.process, ctx, pd, channel, cq, mr, srq, ah, ud, *qps]
        things += [mapping, mr[:8], mr.remote(), ah.remote(ud.qp_num, hca.DEFAULT_QKEY), [mapping.address]]
        things += [pd.get_dma_mr(hca.Access.ALL), hca.SendWR(hca.Opcode.SEND, mr), [hca.RecvWR(mr)]]
        if profile == "mthca":
            things.append(pd.alloc_fmr(hca.Access.ALL, max_pages=2))
        elif profile == "mlx5":
            xrcd = ctx.open_xrcd()
            things += [pd.alloc_mw(1), pd.alloc_mw(2), pd.alloc_mr(2), ctx.alloc_dm(64), xrcd, xrcd.create_qp()]
    waiter = fabric.spawn(channel.get_event, daemon=True)
    held = fabric.faults.hold(after=2)
    return [*things, waiter, held, fabric.sm, fabric.faults, fabric.trace, fabric.queue(), fabric.lock(), bytearray(64)]


@functools.cache
def members(kind):
    return [name for name in dir(kind) if not name.startswith("_") and name not in INTERNAL] + [
        name for name in ("__repr__", "__str__", "__getitem__", "__exit__", "_repr_html_") if hasattr(kind, name)
    ]


def is_ours(thing):
    return type(thing).__module__.startswith("hca_emu") and not isinstance(thing, enum.Enum | BaseException)


@contextlib.contextmanager
def ctrl_c(countdown):
    """Python takes signals as it enters a function and as it returns from one in C."""

    def count(frame, event, argument):
        nonlocal countdown
        if event in ("call", "c_return") and "hca_emu" in frame.f_code.co_filename:
            countdown -= 1
            if countdown == 0 and frame.f_code.co_name != "_hand_over":
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


class Vandal:
    def __init__(self, random):
        self.random = random
        self.fabrics = [hca.Fabric(trace=random.random() < 0.3) for _ in range(2)]
        self.things = [thing for fabric in self.fabrics for thing in populate(fabric)]

    def value(self, name, hint):
        """Mostly of the right type, so that calls get past the first check."""
        choose, chance = self.random.choice, self.random.random()
        fitting = [thing for thing in self.things if is_ours(thing) and type(thing).__name__ in hint]
        if any(word in hint for word in ("Keyed", "Payload", "Memory", "SGE")):
            fitting += [thing for thing in self.things if isinstance(thing, hca.verbs.Keyed | hca.SGE)]
            fitting += [hca.SGE(*(choose(NUMBERS) for _ in range(3)))]
        if fitting and chance < 0.8:
            return choose(fitting[: len(fitting) // choose([1, 2]) + 1])
        if name in ("buffer", "source", "memory", "size"):  # a huge one would only fill the machine
            return choose([bytearray(64), b"fixed", 64, -1, 0, 2**64, memoryview(bytearray(8))[::2], None])
        if chance < 0.8 and ("int" in hint or "float" in hint):
            return choose(NUMBERS[: choose([6, len(NUMBERS)])])
        return choose(choose([NUMBERS, JUNK, ENUMS, self.things]))

    def arguments(self, method):
        args, keywords = [], {}
        for name, parameter in inspect.signature(method).parameters.items():
            hint = str(parameter.annotation)
            if parameter.kind is parameter.VAR_KEYWORD:
                keywords |= {
                    key: self.value(key, "int") for key in self.random.sample(KEYWORDS, self.random.randrange(3))
                }
            elif parameter.default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY:
                args.append(self.value(name, hint))
            elif parameter.default is parameter.empty or self.random.random() < 0.3:
                keywords[name] = self.value(name, hint)
        return args, keywords

    def use(self, thing, name):
        try:
            result = getattr(thing, name)
            if inspect.ismethod(result):
                args, keywords = self.arguments(result)
                result = result(*args, **keywords)
        except (Exception, KeyboardInterrupt) as error:
            OUTCOMES[type(error).__name__] += 1
        else:
            OUTCOMES["accepted"] += 1
            if is_ours(result) and not any(result is known for known in self.things):
                self.things.append(result)

    def strike(self):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2, 0.2)  # a real Ctrl-C, for a wait through years of retries
        random = self.random
        thing = random.choice([thing for thing in self.things if is_ours(thing)])
        name = "close" if random.random() < 0.1 else random.choice(members(type(thing)))
        manner = random.choices(
            ["plain", "thread", "ctrl-c", "task", "callback", "drop", "run"], [10, 1, 4, 1, 1, 1, 2]
        )
        if "MISUSE_VERBOSE" in os.environ:
            print(manner, type(thing).__name__, name, file=sys.stderr)
        use, fabric = functools.partial(self.use, thing, name), random.choice(self.fabrics)
        match manner[0]:
            case "plain":
                use()
            case "thread":
                thread = threading.Thread(target=use)
                thread.start()
                thread.join()
            case "ctrl-c":
                with ctrl_c(random.randrange(1, random.choice([10, 40, 150]))):
                    use()
            case "task":
                fabric.spawn(use, daemon=True)
            case "callback":
                fabric.call_later(0, use)
            case "drop":
                self.things.remove(thing)
                gc.collect(0)
            case "run":
                fabric.sleep(1e-5)

    def leave(self):
        """Close some fabrics, use what is left of them, and drop the rest as they are."""
        for fabric in self.fabrics:
            if self.random.random() < 0.8:
                self.use(fabric, "close")
        for thing in self.random.sample(self.things, 20):
            if is_ours(thing):
                self.use(thing, self.random.choice(members(type(thing))))
        self.random.shuffle(self.things)
        while self.things:
            self.things.pop()


def main(examples, first_seed):
    @seed(first_seed)
    @settings(
        max_examples=examples, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(st.randoms(use_true_random=True))
    def misuse(random):
        faulthandler.dump_traceback_later(60, exit=True)
        vandal = Vandal(random)
        for _ in range(200):
            with contextlib.suppress(Exception, KeyboardInterrupt):
                vandal.strike()
        with contextlib.suppress(KeyboardInterrupt):
            vandal.leave()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    faulthandler.enable()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):  # some methods write files
        misuse()
    print(*(f"{name}={count}" for name, count in OUTCOMES.most_common()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
