"""Both ends of the shim's requests are held to hca/schema.h."""

import contextlib
import errno
import os
import re
import subprocess
from pathlib import Path

import pytest
from fuzz import shim_requests, targets

import hca_emu as hca
import hca_emu.inprocess.waits
from hca_emu.uapi import schema, session
from hca_emu.uapi.explanations import Explanations
from hca_emu.uapi.schema import Reply
from hca_emu.verbs import CompletionQueue

C_SOURCE = Path(__file__).parents[2] / "c_ext"


def compile_call(arguments):
    source = f'#include "message.h"\nvoid f(struct resized_reply *reply) {{ (void)reply; ASK({arguments}); }}'
    argv = ["cc", "-fsyntax-only", "-xc", "-", f"-I{C_SOURCE}/shim", f"-I{C_SOURCE}/engine/include"]
    return subprocess.run(argv, input=source, text=True, capture_output=True)


def test_a_request_with_all_its_fields_compiles():
    result = compile_call("resize_cq, reply, .cq = 1, .cqe = 2")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("resize_cq, reply, .cq = 1", "give every field of resize_cq"),
        ("resize_cq, reply, .cq = 1, .entries = 2", "entries"),
        ("resize_cq, reply, .cq = 1, .cq = 2", "override"),
        ("join, NULL, .guard = 0", "give every field of join"),
        ("alloc_pd, reply, .context = 1", "compatible"),
    ],
)
def test_a_request_that_differs_from_the_schema_does_not_compile(arguments, complaint):
    result = compile_call(arguments)
    assert result.returncode
    assert complaint in result.stderr


def test_every_request_has_a_handler():
    declared = re.findall(r"^HCA_REQUEST\((\w+)", (C_SOURCE / "engine/include/hca/schema.h").read_text(), re.MULTILINE)
    assert sorted(declared) == sorted(session._handlers())


@pytest.mark.parametrize(
    ("parameters", "culprit"),
    [
        ({"cq": CompletionQueue}, "cqe"),
        ({"cq": CompletionQueue, "cqe": int, "flags": int}, "flags"),
        ({"cq": int, "cqe": int}, "cq"),
        ({"cq": CompletionQueue, "cqe": bool}, "cqe"),
    ],
)
def test_a_handler_that_differs_from_the_schema_is_not_accepted(parameters, culprit):
    def resize_cq():
        return Reply()

    resize_cq.__annotations__ = parameters
    with pytest.raises(TypeError, match=f"differ in {culprit}$"):
        session.handles(resize_cq)


@pytest.mark.parametrize("fields", [{"id": 1}, {"id": 1, "ref": 2, "lkey": 3}])
def test_a_reply_that_differs_from_the_schema_is_not_sent(fields):
    with pytest.raises(TypeError, match="the reply to alloc_pd"):
        schema.declaration("alloc_pd").pack_reply(fields)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"format_disk", "there is no request 'format_disk'"),
        (b"resize_cq ?", "resize_cq has 12 bytes of fields, and only 1 came"),
        (b"destroy even_if_removed=2", "a field of destroy is out of range"),
        (b"use_file operation=99", "a field of use_file is out of range (99)"),
        (b"use_file", "use_file cannot take fd as NULL"),
        (b"alloc_pd context=0", "alloc_pd cannot take context as NULL"),
        (b"alloc_pd||text", "alloc_pd takes no body"),
    ],
)
def test_a_malformed_request_is_refused_with_a_reason(line, reason):
    with contextlib.closing(hca.Fabric(live=True)) as fabric:
        kernel = session.Kernel(fabric, Explanations(streaming=False))
        reply = session.Session(kernel, os.getpid()).answer(shim_requests.encode(line), [])
    assert reply.status == -errno.EINVAL
    assert reason in reply.payload.decode()


def test_the_fuzz_seeds_reach_their_handlers():
    replies = targets.use_requests(targets.SEEDS / "requests.txt")
    assert [reply.payload for reply in replies if re.search(b"malformed|was destroyed", reply.payload)] == []
