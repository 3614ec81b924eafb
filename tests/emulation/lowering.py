"""Rewrites Blackwell's PTX for Hopper: each new instruction becomes a call to its stand-in.

An instruction with no rule is left as it is, so that ptxas names it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

# Takes the match of an opcode, and its operands with no brackets. `wide0` and so on are free.
Rule = Callable[[re.Match[str], list[str]], str]

_STATEMENT = re.compile(r"(?<=[;{}:\s])(?:@(!?)(%?\w+)\s+)?([a-z]\w*\.[\w.:]+)([^;]*);")
_HEADER_END = ".address_size 64"
_WARP = "warp."  # ahead of an opcode that all lanes now reach

_ARITHMETIC = r"(?:mov|add|sub|shl|shr|and|or|xor|cvt|mul|mad|setp|selp|bfi|bfe|ld\.param)\.[^;]*;"
_ELECTED_WORK = re.compile(
    r"(?P<election>elect\.sync [^;]*;\s*@%px mov\.s32 (?P<flag>%r\d+), 1;[^}]*\}"
    rf"(?:\s*{_ARITHMETIC})*?\s*setp\.eq\.s32\s+(?P<others>%p\d+), (?P=flag), 0;"
    rf"(?:\s*{_ARITHMETIC})*)\s*@(?P=others) bra\s+(?P<end>\S+);"
    rf"(?P<work>(?:\s*(?:[{{}}]|\.reg [^;]*;|tcgen05\.(?:mma|cp)\.[^;]*;|{_ARITHMETIC}))*)"
    r"(?=\s*(?P=end):)"
)


def _share_with_warp(match: re.Match[str]) -> str:
    """An elected lane would take milliseconds over an MMA. Its warp has the same operands."""
    if "tcgen05." not in match["work"]:
        return match[0]
    return match["election"] + match["work"].replace("tcgen05.", f"{_WARP}tcgen05.")


def _call(name: str, *arguments: object, result: str = "") -> str:
    return f"call {result and f'({result}), '}{name}, ({', '.join(map(str, arguments))});"


def _ctas(opcode: re.Match[str]) -> int:
    return 2 if "cta_group::2" in opcode.string else 1


def _multicast_mask(opcode: re.Match[str], operands: list[str], index: int) -> str:
    return f"cvt.u32.u16 wide0, {operands[index] if 'multicast' in opcode.string else 0};"


def _five(coordinates: list[str]) -> list[str]:
    return coordinates + ["0"] * (5 - len(coordinates))


def _tensor_mma(opcode: re.Match[str], operands: list[str]) -> str:
    *others, accumulate = operands
    call = _call("tcgen05_mma_nvfp4", _ctas(opcode), *others, "wide0")
    return f"selp.b32 wide0, 1, 0, {accumulate}; {call}"


def _tensor_memory_load(opcode: re.Match[str], operands: list[str]) -> str:
    *results, address = operands
    lanes = int(opcode[1][:2])
    # Each result's column and lane, counted from the thread's first.
    cells = [
        (i, 0) if lanes == 32 else (i // 4 * 8 + i % 2, i // 2 % 2 * 8) for i in range(len(results))
    ]
    columns = len(results) * 32 // lanes
    loads = (
        f"ld.global.cg.b32 {result}, [cells + {4 * (128 * column + lane)}];"
        for result, (column, lane) in zip(results, cells, strict=True)
    )
    call = _call("tcgen05_first_cell", address, lanes, columns, result="cells")
    return f".reg .b64 cells; {call} cvta.to.global.u64 cells, cells; {' '.join(loads)}"


def _tensor_load(opcode: re.Match[str], operands: list[str]) -> str:
    rank = int(opcode[1])
    to, tensor_map, *coordinates, barrier = operands[: rank + 3]
    call = _call("tma_load", _ctas(opcode), to, tensor_map, barrier, "wide0", *_five(coordinates))
    return _multicast_mask(opcode, operands, rank + 3) + call


def _tensor_store(opcode: re.Match[str], operands: list[str]) -> str:
    tensor_map, *coordinates, source = operands[: int(opcode[1]) + 2]
    return _call("tma_store", tensor_map, source, *_five(coordinates))


def _replace_in_map(opcode: re.Match[str], operands: list[str]) -> str:
    address, *others = operands
    narrow = "cvt.u32.u64" if address.startswith("%rd") else "mov.b32"
    return f"{narrow} wide0, {address}; {_call(f'replace_{opcode[1]}', 'wide0', *others)}"


def _warp_mma(opcode: re.Match[str], operands: list[str]) -> str:
    *inputs, a_scales, _, a_selector, b_scales, _, b_selector = operands[4:]
    call = _call("mma_nvfp4", *inputs, a_scales, "wide0", b_scales, "wide1", result="sums")
    return (
        f"cvt.u32.u16 wide0, {a_selector}; cvt.u32.u16 wide1, {b_selector}; "
        f".param .align 16 .b8 sums[16]; {call} "
        f"ld.param.v4.f32 {{{', '.join(operands[:4])}}}, [sums];"
    )


def _from_e2m1(opcode: re.Match[str], operands: list[str]) -> str:
    call = _call("cvt_f16x2_e2m1x2", "wide0", result=operands[0])
    return f"cvt.u32.u8 wide0, {operands[1]}; {call}"


def _to_e2m1(opcode: re.Match[str], operands: list[str]) -> str:
    call = _call("cvt_e2m1x2_f32", *operands[1:], result="wide0")
    return f"{call} cvt.u8.u32 {operands[0]}, wide0;"


def _pair_of_floats(opcode: re.Match[str], operands: list[str]) -> str:
    pairs = [(f"wide{2 * i}", f"wide{2 * i + 1}") for i in range(len(operands))]
    packed = ["{{{}, {}}}".format(*pair) for pair in pairs]
    return " ".join(
        [
            *(f"mov.b64 {x}, {y};" for x, y in zip(packed[1:], operands[1:], strict=True)),
            *(f"{opcode[1]} {', '.join(half)};" for half in zip(*pairs, strict=True)),
            f"mov.b64 {operands[0]}, {packed[0]};",
        ]
    )


def _fixed(text: str) -> Rule:
    return lambda opcode, operands: text.format(*operands)


_RULES: dict[str, Rule] = {
    r"cvt\.rn\.f16x2\.e2m1x2$": _from_e2m1,
    r"cvt\.rn\.satfinite\.e2m1x2\.f32$": _to_e2m1,
    r"((?:add|sub|mul|fma)[\w.]*\.f32)x2$": _pair_of_floats,
    r"mma\.sync.*mxf4nvf4.*4X\.m16n8k64.*ue4m3$": _warp_mma,
    r"tcgen05\.alloc": _fixed(_call("tcgen05_alloc", "{}", "{}")),
    r"tcgen05\.dealloc": _fixed(_call("tcgen05_dealloc")),
    r"tcgen05\.(wait|fence)": _fixed("fence.acq_rel.gpu;"),
    r"tcgen05\.relinquish": _fixed(""),
    r"tcgen05\.commit": lambda opcode, operands: (
        _multicast_mask(opcode, operands, 1) + _call("tcgen05_commit", operands[0], "wide0")
    ),
    r"tcgen05\.ld\.sync\.aligned\.(32x32b|16x256b)\.x\d+\.b32$": _tensor_memory_load,
    rf"{_WARP}tcgen05\.mma.*mxf4nvf4.*(block16|4X)$": _tensor_mma,
    rf"{_WARP}tcgen05\.cp.*32x128b\.warpx4$": lambda opcode, operands: _call(
        "tcgen05_cp_32x128b_warpx4", _ctas(opcode), *operands
    ),
    r"clusterlaunchcontrol\.try_cancel.*multicast": _fixed(_call("try_cancel", "{}", "{}")),
    r"clusterlaunchcontrol\.query_cancel\.is_canceled": _fixed("setp.ne.b32 {}, 0, 0;"),
    r"clusterlaunchcontrol\.query_cancel\.get_first_ctaid": _fixed(""),
    # The stand-ins need more registers than a warp that gave some up would have.
    r"setmaxnreg": _fixed(""),
}

# Kernels that read NVFP4 as words keep Hopper's own TMA, and the driver's own maps.
_STAND_IN_MAP_RULES: dict[str, Rule] = {
    r"cp\.async\.bulk\.tensor\.(\d)d.*\.global\.shared::cta": _tensor_store,
    r"cp\.async\.bulk\.tensor\.(\d)d.*\.shared::\w+\.global": _tensor_load,
    r"tensormap\.replace\.tile\.(global_\w+)\.shared": _replace_in_map,
    r"tensormap\.cp_fenceproxy": _fixed(_call("publish_map", "{}", "{}")),
    r"fence\.proxy\.tensormap": _fixed("fence.acq_rel.gpu;"),
    r"prefetch\.tensormap": _fixed(""),
}


def needs_stand_in_maps(ptx: str) -> bool:
    """Kernels for the FP4 tensor cores have maps of 4-bit elements."""
    return "mxf4nvf4" in ptx


def _without_comments(ptx: str) -> str:
    return re.sub(r"//.*", "", ptx)


def _called_stand_ins(body: str, stand_ins: Sequence[str]) -> list[str]:
    called = set(re.findall(r"call (?:\(\S+\), )?(\w+),", body))
    chosen = []
    for index, ptx in enumerate(stand_ins):
        code = _without_comments(ptx).partition(_HEADER_END)[2]
        if called & set(re.findall(r"\.visible \.func\s+(?:\([^)]*\))?\s*(\w+)", code)):
            chosen.append(code.replace(".visible ", "").replace("$str", f"$stand_in{index}_str"))
    return chosen


def lower(ptx: str, stand_ins: Sequence[str]) -> str:
    """`stand_ins` is the PTX of the files in instructions/."""
    rules = _RULES | (_STAND_IN_MAP_RULES if needs_stand_in_maps(ptx) else {})
    has_rule = re.compile("|".join(rules))

    def rewrite(statement: re.Match[str]) -> str:
        negated, guard, opcode, operands = statement.groups()
        if not has_rule.match(opcode):
            return statement[0]
        match, rule = next((m, rule) for p, rule in rules.items() if (m := re.match(p, opcode)))
        skip = f"@{'' if negated else '!'}{guard} bra past;" if guard else ""
        lines = rule(match, re.findall(r"[^\s,\[\]{}]+", operands))
        return f"{{ .reg .b32 wide<8>; {skip} {lines} past: }}"

    header, _, body = _without_comments(ptx).partition(_HEADER_END)
    body = _STATEMENT.sub(rewrite, _ELECTED_WORK.sub(_share_with_warp, body))
    code = "\n".join([*_called_stand_ins(body, stand_ins), body])
    # Each file that prints declares vprintf, and it may be declared only once.
    printing = re.compile(r"\.extern \.func\s+\([^)]*\) vprintf[^;]*;")
    declaration = "".join(printing.findall(code)[:1])
    header = re.sub(r"\.target \w+", ".target sm_90a", header)
    return f"{header}{_HEADER_END}\n{declaration}\n{printing.sub('', code)}"
