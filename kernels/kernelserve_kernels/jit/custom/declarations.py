"""Rewrites the few declarations of a caller's that no macro can. Lines keep their numbers."""

import re

# Each alternative is bounded or cannot fail, so that no source takes long.
_TOKEN = re.compile(
    r"""
      (?P<namespace> (?: \bnamespace\b [\w:\s]{0,200}+ | \bextern \s{0,80}+ "C" \s{0,80}+ ) \{ )
    | (?P<shared> \b (?: extern \s [\w\s]{0,40}? )? __shared__ \b (?: [^;{}\#] (?<!\]\n) ){0,400} )
    | (?P<alias> \b (?: typedef \s [\w\s]{0,60}? | using \s{1,80}+ ) )
      (?P<integer> \b (?: u?int(?:8|16|32|64|ptr) | size | ptrdiff ) _t ) (?= \s{0,80}+ [;=] )
    | //[^\n]* | /\* .*? (?: \*/ | \Z ) | " (?: \\. | [^"\\\n] )*+ "? | ' \\? . ' | [{}]
    """,
    re.VERBOSE | re.DOTALL,
)


def rewritten(source: str, *, simulated: bool) -> str:
    scopes: list[bool] = []  # for each open brace, whether it is a namespace's
    functions = 0  # how many are not

    def rewrite(token: re.Match[str]) -> str:
        nonlocal functions
        text = token[0]
        if token["namespace"] or text == "{":
            scopes.append(text != "{")
            functions += text == "{"
        elif text == "}" and scopes:
            functions -= not scopes.pop()
        elif token["integer"] and not scopes:
            # The prelude has this type, as wide but perhaps spelled otherwise.
            return f"{token['alias']}ks_unused_{token['integer']}"
        elif token["shared"]:
            # NVRTC allows `alignas` among the specifiers, and C++ does not.
            text = re.sub(r"\balignas(?=\s*\(\s*(\d|sizeof|alignof))", "__align__", text)
            return _for_host(text, is_local=functions > 0) if simulated else text
        return text

    return _TOKEN.sub(rewrite, source)


def _for_host(shared: str, *, is_local: bool) -> str:
    if not re.search(r"\bextern\b", shared):
        # One binary serves both wave sizes, so an array gets room for either.
        return re.sub(r"\bwarpSize\b", "64", re.sub(r"(/\s*)warpSize\b", r"\g<1>32", shared))
    shared = re.sub(r"\b(extern|__shared__)\b", "", shared)
    if not is_local:
        return "extern __thread " + re.sub(r"\](?!\s*\[)", "] KS_DYNAMIC_LABEL", shared)
    # In a template, GCC would drop the label.
    return re.sub(r"\b(\w+)(\s*)\[ *\]([^,]*)", r"(*const \1)\2\3 = ks_DynamicShared()", shared)
