"""GBNF against a small reader of the tests' own, which draws strings from a grammar and lists its short ones."""

import itertools
import os
import random
import re
from pathlib import Path

import pytest

from ovenbird import OptionError
from ovenbird.chat.constraints import gbnf, lexemes
from ovenbird.chat.formats.reply_format import PLAIN
from tests.chat.constraints.writers import COMPILER, accepts

SAMPLES = ["arithmetic", "c", "chess", "english", "japanese", "json", "json_arr", "list"]
WORD = r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|[\w-]+\s*::=|[\w-]+|\{[\d, ]+\}|\S'
ALPHABET = [*map(chr, [9, 10, *range(32, 127)]), *"éあア一、🐦"]


def read(source):
    """Rules as alternatives, each a list of (word or alternatives, least, most)."""
    rules = {}
    for word in re.findall(WORD, source):
        if word.endswith("::="):
            stack = [rules.setdefault(word[:-3].strip(), [[]])]
        elif word == "|":
            stack[-1].append([])
        elif word == "(":
            stack[-1][-1].append((group := [[]], 1, 1))
            stack.append(group)
        elif word == ")":
            stack.pop()
        elif word[0] in "*+?{":
            bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(word, word[1:-1]).split(",")
            stack[-1][-1].append(([[stack[-1][-1].pop()]], int(bounds[0]), int(bounds[-1] or 99)))
        elif word[0] != "#":
            stack[-1][-1].append((word, 1, 1))
    return rules


def spellings(word):
    if word[0] == '"':
        return [word[1:-1].encode("raw_unicode_escape").decode("unicode_escape")]
    return list(filter(re.compile(word, re.DOTALL).fullmatch, ALPHABET))


def drawn(rules, item, draw, depth=0):
    if depth > 40:
        raise RecursionError
    if isinstance(item, str):
        return drawn(rules, rules[item], draw, depth + 1) if item in rules else draw.choice(spellings(item))
    counts = [(inner, draw.randint(low, min(high, low + 2))) for inner, low, high in draw.choice(item)]
    return "".join(drawn(rules, inner, draw, depth + 1) for inner, count in counts for _ in range(count))


def assert_accepts_what_is_drawn(source, count):
    rules = read(source)
    draw = random.Random(0)
    texts = set()
    while len(texts) < count:
        try:
            text = drawn(rules, "root", draw)
        except RecursionError:
            continue
        if len(text) < 300:
            texts.add(text)
    assert [text for text in texts if not accepts(text, grammar=source)] == []


def language(rules, alphabet, longest):
    """All of a grammar's short strings."""
    known = {name: set() for name in rules}

    def joined(first, second):
        return {a + b for a in first for b in second if len(a + b) <= longest}

    def strings(item):
        if isinstance(item, str):
            return known[item] if item in rules else {text for text in spellings(item) if set(text) <= set(alphabet)}
        found = set()
        for sequence in item:
            texts = {""}
            for inner, low, high in sequence:
                once = strings(inner)
                powers = list(itertools.accumulate([once] * min(high, low + longest), joined, initial=texts))
                texts = set().union(*powers[low:])
            found |= texts
        return found

    while (more := {name: strings(rule) for name, rule in rules.items()}) != known:
        known = more
    return known["root"]


@pytest.mark.parametrize("name", SAMPLES)
def test_llama_cpps_samples_accept_strings_drawn_from_them(name):
    if not (tree := os.environ.get("OVENBIRD_LLAMA_CPP")):
        pytest.skip("llama.cpp's grammars are not in this project; point OVENBIRD_LLAMA_CPP at its source")
    assert_accepts_what_is_drawn(Path(tree, "grammars", f"{name}.gbnf").read_text("utf-8"), 100)


OWN = {
    "sums": r"""
        root ::= (sum "=" gap atom "\n")+
        sum ::= atom ([+*] gap atom)*
        atom ::= [a-z] [a-z0-9]* gap | [0-9]+ gap | "(" gap sum ")" gap
        gap ::= [ \n]*""",
    "program": r"""
        root ::= statement+
        statement ::= ("let" | "if") " "? name "=" name ";" | name "(" ");" | "{" statement* "}" | "--" [^\n]* "\n"
        name ::= [a-z_]+""",
    "moves": r"""root ::= (move " "?){1,3}   # a comment, with "quotes"
        move ::= [KQ]? [a-h]? [1-8]? [a-h] [1-8] | "O-O" "-O"?""",
    "words": r"""root ::= word ([ 、] word)* end
        word ::= [ぁ-ゟ]+ | [ァ-ヿ一-鿿]+ | [A-Za-z'-]+
        end ::= "." | "(" root ")" """,
    "data": r"""
        root ::= "[" gap (item ("," gap item)*)? "]" gap
        item ::= root | "\"" ([^"\\\x00-\x1F] | "\\" ["\\n])* "\"" gap | "-"? [0-9]{1,4} gap
        gap ::= | " " | "\n" [ \t]{0,4}""",
    "lines": r"""root ::= ("* " [^\n\u2028]+ "\n"){2,} .?""",
}


@pytest.mark.parametrize("name", OWN)
def test_grammars_of_each_kind_accept_strings_drawn_from_them(name):
    assert_accepts_what_is_drawn(OWN[name], 15)


def random_grammar(draw):
    def choice(depth):
        atoms = ['"a"', '"あ"', '"ア"', '"aあ"', "[aあ]", "[^a]", '""', "x", "y", draw.choice(["root", "y"])]
        atoms += [f"({choice(depth - 1)})" for _ in range(3 * depth)]
        repeats = ["", "", "", "*", "+", "?", "{2}", "{0,2}"]
        sequences = (
            " ".join(draw.choice(atoms) + draw.choice(repeats) for _ in range(draw.randint(1, 3)))
            for _ in range(draw.randint(1, 2))
        )
        return " | ".join(sequences)

    regular = re.sub("root|x|y", '"a"', choice(draw.randrange(2)))
    return f'root ::= {choice(1)}\nx ::= "ア" | "あ" {choice(0)}\ny ::= {regular}'


# OVENBIRD_GRAMMARS=400 compares more random grammars with their languages.
@pytest.mark.parametrize("seed", range(int(os.environ.get("OVENBIRD_GRAMMARS", "25"))))
def test_a_random_grammar_accepts_its_language_and_nothing_else(seed):
    source = random_grammar(random.Random(seed))
    expected = language(read(source), "aあア", 4)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("aあア", repeat=length)]
    try:
        accepted = {text for text in texts if accepts(text, grammar=source)}
    except OptionError as error:
        if "no text fits it" not in str(error):
            raise
        accepted = set()
    assert accepted == expected, source


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= w "s" r\nw ::= [a-z]+\nr ::= "." | "(" r ")"', "cats.", "cat."),
        (r'root ::= "\U0001F426\u00e3\x41\[\]\"\\\t\x7f"', '🐦ãA[]"\\\t\x7f', "🐦"),
        (r"root ::= [\]\[\-a-c^/&~]+ [+-]", "][-b^/&~-", "d+"),
        ('root ::= a-b A-B aB 1 start\na-b ::= "1"\nA-B ::= "2"\naB ::= "3"\n1 ::= "4"\nstart ::= "5"', "12345", "1"),
        ('root ::= "a"\nroot ::= "b"', "b", "a"),
        ('root ::=\n  "#" ( # why\n "a" |\n "b" ){ 2 }', "#ab", "#a"),
        ('root ::= "ab"{0} "c"+? .', "\n", "ab\n"),
        ('root ::= "a"{1,1999}', "a" * 50, ""),
        ("root ::= <[97]> !<[97]>", "ab", "aa"),
        ("root ::= <think> [a-z]* </think>", "<think>a</think>", "a"),
        (
            "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1} | "b"\n' for n in range(3000)) + 'r3000 ::= "c"',
            "aab",
            "c",
        ),
    ],
    ids=range(11),
)
def test_gbnf_is_read_as_llama_cpp_reads_it(source, good, bad):
    assert accepts(good, grammar=source)
    assert not accepts(bad, grammar=source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('start ::= "a"', "no rule named root"),
        ('root ::= a\n\na ::= "x" b', "line 3: the rule 'b' is not defined"),
        (r'root ::= "\d"', r"the escape \\d is unknown"),
        ('root ::= "a', "cannot read"),
        ('root ::= "a")', "closes nothing"),
        ("root ::= *", "repeats nothing"),
        ("root ::= <absent>", "<absent> is not a token"),
        ('root ::= "a" root', "can never end"),
        ("root ::= " + "(" * 200, "more than 100 deep"),
    ],
)
def test_a_mistake_is_named(source, cause):
    with pytest.raises(OptionError, match=f"grammar is not valid GBNF: .*{cause}"):
        COMPILER.compile(PLAIN, grammar=source)


def test_what_is_safe_stays_with_the_fast_lexer():
    rules = gbnf.parse('root ::= "(" root ")" | "<" [a-z]+ ">"', {}.get)
    lark = lexemes.as_lark(rules, rules["root"])
    assert re.search(r"^T\d+: T\d+\{1,\}$", lark, re.MULTILINE)
    assert not re.search(r"^r\d+: .*\{", lark, re.MULTILINE)
