"""Reading a call's arguments into JSON as they arrive, and saying at each step what may come next."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from syclama.chat.cursor import Cursor, Malformed, Waiting
from syclama.chat.parameters import LEADING_SPACE, Parameters, kind_of, lark, then
from syclama.chat.patterns import SPACE, atoms, cut, escaped, regex
from syclama.chat.syntax import Bracketed, Calls, Tagged
from syclama.chat.values import Values, Write, inside, read_value

Expect = Callable[..., None]  # takes the grammars, one of which the text must keep to from the cursor on
UNENDING = ""  # in place of a grammar: any text will do, but the reply may not end
_PAST_THE_END = r"[}\],]{0,2}"  # which one token often closes too
_TAGGED_KEY = re.compile(r"[^<>\"'\n]*")


def expect_nothing(*grammars: str) -> None:
    pass


class _Arguments:
    def __init__(self, cursor: Cursor, parameters: Parameters, write: Write, expect: Expect) -> None:
        self._cursor, self._parameters, self._write, self._given = cursor, parameters, write, set[str]()
        self._expect: Expect = expect if parameters.is_held else expect_nothing

    def _begin(self, key: str) -> None:
        self._write(f'{", " if self._given else "{"}"{inside(key)}": ')
        self._given.add(key)

    def _end(self) -> None:
        self._write("}" if self._given else "{}")
        self._expect()

    def _following(self, before_key: str, after_key: str, end: str) -> str:
        """A further key, or the end if nothing is missing."""
        keys = self._parameters.keys(self._given)
        options = [before_key + keys + after_key] if keys else []
        return f"{SPACE}({'|'.join(options + [end] * (not keys or not self._parameters.lacks(self._given)))})"


class BracketedArguments(_Arguments):
    def read(self, form: Bracketed) -> Waiting[None]:
        cursor, parameters, values = self._cursor, self._parameters, Values(self._cursor, form.quote)
        mark = escaped('"') * form.quotes_keys
        after_key, closing = mark + escaped(form.assign), escaped(form.closing) + _PAST_THE_END
        self._expect(lark(then(SPACE + escaped(form.opening) + self._following(mark, after_key, closing))))
        if parameters.is_tangled and form == Bracketed():
            self._expect(lark(LEADING_SPACE, parameters.whole(), f"/{_PAST_THE_END}/"))
            expect, self._expect = self._expect, lambda *grammars: None if grammars else expect()
        if quote := (yield from values.open_string()):
            return (yield from self._from_string(values, quote))
        yield from cursor.need(form.opening)
        while not (yield from cursor.take(form.closing)):
            self._begin(key := (yield from values.key(form.assign)))
            if parameters.is_held:
                rules, schema = list[str](), parameters.schema_of(key)
                value = (
                    parameters.quoted(schema, form.quote, rules) if form.quote else self._scalar_or_json(schema, form)
                )
                after = then(self._following(escaped(",") + SPACE + mark, after_key, closing))
                self._expect(lark(LEADING_SPACE, value, after, rules="\n".join(rules)))
            yield from values.value(self._write)
            if (yield from cursor.peek()) != form.closing:
                yield from cursor.need(",")
        self._end()

    def _scalar_or_json(self, schema: object, form: Bracketed) -> str:
        words = _python_words(self._parameters.kinds(schema)) if form.assign == "=" else []
        return f"({' | '.join([self._parameters.as_json(schema), *words])})"

    def _from_string(self, values: Values, quote: str) -> Waiting[None]:
        pieces: list[str] = []
        yield from values.rest_of_string(quote, pieces.append)
        if not isinstance(arguments := read_value("".join(pieces) or "{}"), dict):
            raise Malformed
        self._write(json.dumps(arguments, ensure_ascii=False))


class TaggedArguments(_Arguments):
    def read(self, form: Tagged, calls: Calls, is_marked: bool) -> Waiting[None]:
        """Unless the call `is_marked`, it lacks its outer marks, and may end without them too."""
        self._form, self._opening, self._is_marked = form, calls.opening, is_marked
        cursor, self._after_key = self._cursor, regex(cut(form.assign, 1)[0])
        self._expect(lark(then(self._next(form.first))))
        before_key = form.first
        while (yield from cursor.take(before_key)):
            if keys := self._parameters.keys(self._given):
                self._expect(lark(then(keys + regex(form.assign.rstrip()), f"({escaped(form.padding[0])})?")))
            key, start = (yield from cursor.take_run(_TAGGED_KEY)).strip(), cursor.at
            yield from cursor.need(form.assign)
            self._begin(key)
            yield from self._value(key, atoms(cursor.text[start : cursor.at]) == atoms(form.string_assign))
            before_key = form.next
        if not (yield from self._is_end(cursor.at)):
            raise Malformed
        self._end()

    def _next(self, before_key: str) -> str:
        return self._following(regex(before_key.lstrip()), self._after_key, regex(self._form.end.strip()))

    def _value(self, key: str, says_string: bool) -> Waiting[None]:
        cursor, parameters, form = self._cursor, self._parameters, self._form
        kinds = parameters.kinds(schema := parameters.schema_of(key)) or ({"string"} if says_string else set())
        is_free = self._hold(schema, kinds)
        if (yield from cursor.has(form.padding[0], cursor.at)):
            cursor.at += len(form.padding[0])
        if kinds == {"string", "null"}:
            for word in ("null", "None"):
                end = yield from cursor.past(word + " " + form.close, cursor.at)
                kinds = kinds if end is None else {"null"}
        if "string" in kinds and kinds <= {"string", "null"}:
            self._write('"')
            yield from self._text(lambda text: self._write(inside(text)), is_free)
            self._write('"')
            return
        pieces: list[str] = []
        yield from self._text(pieces.append, is_free)
        value: object = "".join(pieces)
        with suppress(Malformed):
            if kind_of(typed := read_value("".join(pieces))) in kinds - {"string"} or "string" not in kinds:
                value = typed
        self._write(json.dumps(value, ensure_ascii=False))

    def _hold(self, schema: object, kinds: set[str]) -> bool:
        """Expect the value and what follows it. Returns whether any text will do in its place."""
        parameters, form = self._parameters, self._form
        if not parameters.is_held:
            return True
        text = parameters.text(schema, form.close.strip()) if "string" in kinds else None
        if not kinds or ("string" in kinds and not text):
            self._expect(UNENDING)
            return True
        after = then(SPACE + regex(form.close.strip()) + self._next(form.next))
        pads = [f"/{escaped(pad)}/" * bool(pad) for pad in form.padding]
        grammars = (
            [lark("VALUE", rules=f"VALUE: {pads[0]} ({text}) {pads[1]} {after.replace(SPACE, '', 1)}")] if text else []
        )
        if kinds - {"string"}:
            options = " | ".join([parameters.as_json(schema), *_python_words(kinds)])
            grammars.append(lark(LEADING_SPACE, f"({options})", after))
        self._expect(*grammars)
        return False

    def _text(self, write: Write, is_free: bool) -> Waiting[None]:
        """The closing tag ends it only before a further argument or the call's end."""
        cursor, form = self._cursor, self._form
        if form.has_cdata and (yield from cursor.take("<![CDATA[")):
            form = replace(form, close="]]>" + form.close)
        padding, special = form.padding[1], re.compile(f"[{re.escape(form.padding[1] + form.close.strip()[0])}]")
        while not cursor.is_over:
            if text := (yield from cursor.up_to(special)):
                write(text)
                continue
            start = cursor.at
            tag = start + len(padding) * (yield from cursor.has(padding, start))
            if not (yield from cursor.ahead(tag)).isspace() and (end := (yield from cursor.past(form.close, tag))):
                cursor.at = end
                if is_free and self._parameters.lacks(self._given):
                    self._expect(lark(then(self._next(form.next))))
                elif is_free:
                    self._expect()
                if (yield from cursor.past(form.next, end)) or (yield from self._is_end(end)):
                    return
            write(cursor.text[start : start + 1])
            cursor.at = start + 1
        raise Malformed

    def _is_end(self, at: int) -> Waiting[bool]:
        cursor, (first, rest) = self._cursor, cut(self._form.end, 1)
        if (inner := (yield from cursor.past(first, at))) is None:
            skips_first = bool(atoms(rest)) and (yield from cursor.past(rest, at))
            return bool(skips_first) or not (yield from cursor.ahead((yield from cursor.past_space(at))))
        if (
            not self._is_marked
            or (yield from cursor.past(rest, inner))
            or (yield from cursor.past(self._opening, inner))
        ):
            return True
        return not (yield from cursor.ahead((yield from cursor.past_space(inner))))


def _python_words(kinds: set[str]) -> list[str]:
    """Which some templates write, and so their models too."""
    return ['"True"', '"False"'] * ("boolean" in kinds) + ['"None"'] * ("null" in kinds)
