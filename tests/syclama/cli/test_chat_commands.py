"""`/save`, `/load` and `/help`, and telling commands from messages."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

import syclama
from syclama.cli.chat_commands import parse_command
from syclama.vision.data_url import read_data_url
from tests.support.models import TEMPLATE

STORED = Path(__file__).parents[2] / "data" / "stored" / "conversation.json"
TURN = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Yes"}]


@pytest.fixture
def chat(cli, tiny, pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(lines, *flags):
        pipe("\n".join(lines).encode())
        return cli(
            "chat", "-m", tiny.path, "--chat-template-file", TEMPLATE, "--temp", 0, "--ignore-eos", "-n", 6, *flags
        )

    return run


def errors(outcome):
    return [line for line in outcome.err.splitlines() if line.startswith("error:")]


def saved(name):
    return json.loads(Path(name).read_bytes())


def test_a_conversation_goes_on_in_another_run_and_in_python(chat, tiny):
    first = chat(["One", '/SAVE "a b.json"'], "-sys", "Be brief")
    second = chat(["/load a b.json", "Two", "/save a b.json"])
    assert (first.status, second.status) == (0, 0)
    assert first.out + second.out == chat(["One", "Two"], "-sys", "Be brief").out
    *earlier, last = saved("a b.json")["messages"]
    assert earlier[0] == {"role": "system", "content": "Be brief"}
    with syclama.LLM(tiny.path, chat_template_file=TEMPLATE, temperature=0, ignore_eos=True) as llm:
        assert llm.chat(earlier, max_tokens=6).text == last["content"]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_only_the_owner_can_read_the_file(chat):
    Path("old.json").touch()
    os.chmod("old.json", 0o644)
    assert chat(["One", "/save new.json", "/save old.json"]).status == 0
    assert [os.stat(name).st_mode & 0o777 for name in ("new.json", "old.json")] == [0o600, 0o600]


def test_reasoning_is_saved(chat):
    outcome = chat(["One", "/save a.json"], *thinking_flags())
    reply = saved("a.json")["messages"][-1]
    assert reply["reasoning_content"].strip() and reply["reasoning_content"] in outcome.err
    assert reply["content"] == outcome.out.removesuffix("\n")


def thinking_flags():
    source = (
        "{% for m in messages %}<s>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n<think>{% endif %}"
    )
    Path("thinking.jinja").write_text(source)
    return "--chat-template-file", "thinking.jinja"


def test_the_stored_file_opens_and_images_are_saved_as_data(cli, pipe, vision_model, tmp_path):
    files = vision_model("idefics3")
    stored = saved(STORED)["messages"]
    image = stored[1]["content"][0]
    (picture := tmp_path / "red.png").write_bytes(read_data_url(image["image_url"]["url"]))
    pipe(f"/load {STORED}\n/image {picture}\nHi\n/save {tmp_path / 'a.json'}".encode())
    flags = ["-ctk", "f32", "-ctv", "f32", "-c", 1024, "-ub", 64, "--temp", 0, "--ignore-eos", "-n", 6]
    assert cli("chat", "-m", files.model, "--mmproj", files.projector, *flags).status == 0
    question = {"role": "user", "content": [image, {"type": "text", "text": "Hi"}]}
    assert saved(tmp_path / "a.json")["messages"][:-1] == [*stored, question]


def test_a_file_loads_as_editors_leave_it(chat):
    text = json.dumps(TURN, indent=1).replace("\n", "\r\n").replace("user", "User")
    Path("bare.json").write_bytes(text.encode("utf-8-sig"))
    Path("wide.json").write_bytes(text.encode("utf-16"))
    Path("body.json").write_text(json.dumps({"model": "any", "messages": TURN}))
    Path("open.json").write_text(json.dumps([*TURN, {"role": "user", "content": "Two"}]))
    lines = [line for name in ("bare", "wide", "body") for line in (f"/load {name}.json", "Two", "/clear")]
    assert chat(lines)[:2] == (0, 3 * chat(["/load open.json", "/regen"]).out)


def test_bad_files_and_commands_get_one_line_each_and_change_nothing(chat, tiny):
    contents = {
        "notes.txt": b"Dear diary",
        "model.gguf": Path(tiny.path).read_bytes()[:5000],
        "numbers.json": b"[1, 2]",
        "cut.json": json.dumps(TURN).encode()[:-9],
        "deep.json": b"[" * 100_000,
        "count.json": json.dumps({"messages": TURN, "forgotten_turns": "1"}).encode(),
    }
    lines = [f"{command} {name}" for command in ("/load", "/save") for name in contents for _ in range(2)]
    contents["body.json"] = json.dumps({"model": "any", "messages": TURN}).encode()
    contents["content.json"] = b'[{"role": "user", "content": 3}]'
    for name, content in contents.items():
        Path(name).write_bytes(content)
    lines += 2 * ["/save body.json"] + 2 * ["/load content.json"] + 2 * [f"/load {STORED}"]
    lines += ["/load absent", "/save absent/a.json", "/save absent/", "/save .", "/save a\0", f"/save {'a' * 300}"]
    lines += ["/save", "/laod a.json", "/bye", "/clear now"]
    outcome = chat(["One", *lines, "Two"])
    assert outcome[:2] == (1, chat(["One", "Two"]).out)
    assert len(errors(outcome)) == len(lines)
    assert {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()} == contents


def test_a_conversation_is_lost_only_if_the_command_is_repeated(chat):
    Path("a.json").write_text(json.dumps(TURN))
    kept = chat(["Two", "/load a.json", "/save a.json", "/load a.json", "/save b.json", "/load a.json"])
    assert len(errors(kept)) == 3 and "loaded 2 messages" in kept.err
    assert saved("a.json") == TURN and saved("b.json")["messages"][0]["content"] == "Two"
    cleared = chat(["/load a.json", "/clear", "/save a.json", "Two", "/save a.json"])
    assert len(errors(cleared)) == 2 and saved("a.json") == TURN
    chat(["Three", "/load b.json", "/load b.json", "/save a.json", "/save a.json"])
    assert saved("a.json") == saved("b.json")


def test_forgotten_turns_are_saved_and_stay_forgotten_only_if_they_do_not_fit(chat):
    lines = [f"It was cold day {number}" for number in range(7)]
    first = chat([*lines, "/save a.json"], "-c", 160)
    assert [message["content"] for message in saved("a.json")["messages"][::2]] == lines
    assert saved("a.json")["forgotten_turns"] > 0
    second = chat(["/load a.json", "Two"], "-c", 160)
    assert "does not see the oldest" in second.err
    assert first.out + second.out == chat([*lines, "Two"], "-c", 160).out
    assert "oldest" not in chat(["/load a.json", "Two"], "-c", 1024).err


def test_help_lists_the_commands_of_the_manual(chat):
    manual = (Path(__file__).parents[3] / "docs" / "usage.md").read_text(encoding="utf-8")
    listed = re.findall(r"^/\w+", chat(["/help"]).err, re.MULTILINE)
    assert sorted(listed) == sorted(re.findall(r"^\| `(/\w+)", manual, re.MULTILINE)) != []


@pytest.mark.parametrize(
    "line", ["/etc/hosts", "/etc/hosts is odd", "/srv is full", "/save/a.txt", "/no_think", "// a"]
)
def test_a_path_is_no_command(line):
    assert parse_command(line) == []
