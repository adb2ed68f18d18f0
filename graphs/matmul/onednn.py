"""Prompt matmul through oneDNN: stage the inputs, and then for each slab of rows stage its weights and multiply."""

import os
from collections.abc import Mapping
from dataclasses import replace

from dequant import F16, F32, Strided, convert
from graphs.matmul import own
from graphs.matmul.onednn_forms import Form, InputForm, as_on_a_gpu, candidates, form_of
from graphs.matmul.onednn_staging import SHARES, SPAN, input_kernel, tile_kernel, weight_kernel
from graphs.matmul.onednn_tiling import Block, Tiling
from graphs.matmul.product import Piece, Product
from sycl_backend import Argument, CommandGraph, HostStep, Pointer, Scratch, ceil_div
from sycl_backend.onednn import TYPE_BITS, MatmulCall, MatmulShape

__all__ = ["calls_in", "candidates", "record"]

_SCRATCHPAD_BYTES = 1 << 20  # on a GPU, or for each of a CPU's threads


def calls_in(graph: CommandGraph) -> list[MatmulCall]:
    """One for each shape. `call.primitive(device)` creates its primitive, which names its `implementation`."""
    actions = (step.action for step in graph.steps if isinstance(step, HostStep))
    return list({action.shape: action for action in actions if isinstance(action, MatmulCall)}.values())


def record(graph: CommandGraph, product: Product, pieces: Mapping[Piece, str | None]) -> None:
    forms = {
        piece: form_of(graph.facts, piece.slab.format, candidate) for piece, candidate in pieces.items() if candidate
    }
    assert len(forms) == len(pieces)
    recorder = _Recorder(graph, product)
    if product.routes or graph.facts.hardware.family == "cpu":
        _leave_room_for_own_kernels(graph, product, pieces)
    # All of the input is read before any result is written, since the two may share memory.
    wanted = dict.fromkeys(form.inputs for form in forms.values())
    inputs = {form: recorder.stage_inputs(form, number) for number, form in enumerate(wanted)}
    for piece, form in forms.items():
        recorder.multiply(piece, form, inputs[form.inputs])


def _leave_room_for_own_kernels(graph: CommandGraph, product: Product, pieces: Mapping[Piece, str | None]) -> None:
    """The largest batch's memory must serve those that are no prompt: among many experts, even hundreds of tokens."""
    unplayed = CommandGraph(graph.facts)
    own.record(unplayed, product, dict.fromkeys(pieces))
    given = [place.at(0).buffer for place in (product.x.x.place, product.x.other, product.out.place) if place]
    room = {str(number): scratch for number, scratch in enumerate(unplayed.assign_slots()) if scratch not in given}
    graph.steps.append(HostStep("room for smaller batches", lambda device, places: None, room))


def _scratch(name: str, nbytes: int) -> Pointer:
    """No two of one name are in use at once, so each gets the same slot of an arena whatever the batch."""
    return Scratch(("oneDNN matmul", name), nbytes).at(0)


class _Recorder:
    def __init__(self, graph: CommandGraph, product: Product) -> None:
        self.graph, self.product, self.facts = graph, product, graph.facts
        self.tiling, self.columns = Tiling(self.facts, product), product.matrix.padded_columns
        self.pad_bytes = _SCRATCHPAD_BYTES * ((os.cpu_count() or 1) if self.facts.hardware.kind == "cpu" else 1)
        self.scratchpad = _scratch("scratchpad", self.pad_bytes)
        self.experts = self.sources = None
        if routes := product.routes:
            self.experts = _scratch("experts", 4 * self.tiling.most_tiles)
            self.sources = _scratch("sources", 4 * self.tiling.most_places)
            graph.launch(
                tile_kernel("fill_tiles"),
                self.tiling.most_places // self.tiling.tile,
                grain=8,
                size=self.tiling.tile,
                n_spans=routes.n_ranges,
                spans=routes.expert_ranges,
                owners=routes.sorted_choices,
                chosen=routes.expert_ids,
                experts=self.experts,
                sources=self.sources,
            )
        x = product.x.x
        self.measures = _scratch("measures", 4 * 2 * SHARES * x.count)
        tasks = x.count * SHARES * self.facts.hardware.threads_per_row
        graph.launch(input_kernel("measure_inputs"), tasks, 16, False, **self._input, measures=self.measures)

    @property
    def _input(self) -> dict[str, Argument]:
        """A kernel's INPUT_PARAMETERS."""
        pending, x = self.product.x, self.product.x.x
        rows: dict[str, Argument] = {"x": x.place, "x_stride": x.stride, "width": x.width}
        return rows | {"function": pending.function, "other": pending.other, "other_stride": pending.other_stride}

    def _place_bytes(self, form: InputForm) -> dict[str, int]:
        """Of each array that holds a place's input."""
        sizes = {"inputs": self.columns * TYPE_BITS[form.type] // 8, "factors": 4}
        if form.type == "s8":
            sizes["input_scales"] = self.columns // 32 * 2
        if form.sum_run:
            sizes["sums"] = self.columns // form.sum_run * 4
        return sizes

    def stage_inputs(self, form: InputForm, number: int) -> dict[str, Pointer]:
        tiling, routes, x = self.tiling, self.product.routes, self.product.x.x
        sizes = self._place_bytes(form)
        staged = {name: _scratch(f"{name} {number}", size * tiling.most_places) for name, size in sizes.items()}
        self.graph.launch(
            input_kernel("stage_inputs", form),
            (tiling.n_tiles * tiling.tile if routes else x.count) * self.columns // 32,
            256,
            False,
            **self._input,
            epsilon=self.product.x.epsilon,
            measures=self.measures,
            routed=routes is not None,
            sources=self.sources,
            repeats=routes.n_choices // x.count if routes else 1,
            **{name: staged.get(name) for name in ("inputs", "input_scales", "sums", "factors")},
        )
        return staged

    def multiply(self, piece: Piece, form: Form, inputs: dict[str, Pointer]) -> None:
        tiling, step = self.tiling, self.tiling.rows_in_call(form, piece.n_rows)
        most_rows = step * tiling.most_tiles_in_call(form, piece.n_rows)
        weights = {name: _scratch(name, size * most_rows) for name, size in form.row_bytes(self.columns).items()}
        results = _scratch("results", 4 * tiling.most_in_call * step)
        for first_row in range(0, piece.n_rows, step):
            n_rows = min(step, piece.n_rows - first_row)
            for block in tiling.blocks(form, piece.n_rows):
                chunk = self._chunk(piece, block, first_row, n_rows)
                if tiling.routed or not block.first_place:
                    self.graph.launch(
                        weight_kernel(piece.slab.format, form),
                        block.n_tiles * n_rows * ceil_div(self.columns, 32 * SPAN),
                        64,
                        False,
                        slab=piece.slab.buffer,
                        columns=self.columns,
                        **chunk,
                        **{name: weights.get(name) for name in ("weights", "weight_scales", "minimums")},
                    )
                sizes = self._place_bytes(form.inputs)
                operands = weights | {name: inputs[name].at(block.first_place * sizes[name]) for name in inputs}
                out = self.product.out.place.at(4 * (piece.first_column + first_row))
                out = out if tiling.routed else out.at(4 * block.first_place * self.product.out.stride)
                shape = MatmulShape(block.n_tiles, block.tile, n_rows, self.columns, n_rows, "f16", "f16")
                if self._writes_in_place(block):
                    shape = replace(shape, result_stride=self.product.out.stride, factors=True)
                    # `results` is named all the same, so that there is room for it when a batch is smaller.
                    operands |= {"results": out, "unused": results}
                    self._products(replace(shape, adds=self.product.accumulate), form, operands)
                else:
                    self._products(shape, form, operands | {"results": results})
                    self._place_results(piece, block, chunk, n_rows, results, operands["factors"], out)

    def _chunk(self, piece: Piece, block: Block, first_row: int, n_rows: int) -> dict[str, Argument]:
        """A kernel's CHUNK_PARAMETERS."""
        return {
            "slab_rows": piece.slab.n_rows,
            "first_row": first_row - piece.first_row,
            "n_rows": n_rows,
            "expert_rows": piece.n_rows if self.experts else 0,
            "experts": self.experts and self.experts.at(4 * block.first_place // block.tile),
        }

    def _writes_in_place(self, block: Block) -> bool:
        """Whether oneDNN's results need nothing but their factors, and each has its row in the product."""
        whole = not self.tiling.routed and block.first_place + block.tile <= self.product.out.count
        return whole and not self.product.matrix.affine and as_on_a_gpu(self.facts)

    def _products(self, in_halves: MatmulShape, form: Form, operands: dict[str, Pointer]) -> None:
        types = {"input_type": form.inputs.type, "weight_type": form.weight_type, "scale_type": form.scale_type}
        self._call(replace(in_halves, group=form.group, **types), operands)  # type: ignore[arg-type]
        if form.inputs.sum_run:
            shape = replace(in_halves, columns=2 * self.columns // form.group, by_column=True, adds=True)
            self._call(shape, operands | {"inputs": operands["sums"], "weights": operands["minimums"]})

    def _call(self, shape: MatmulShape, operands: dict[str, Pointer]) -> None:
        if self.facts.hardware.onednn_type == "f32":
            if shape.input_type == "f16":
                wide = self._widened("inputs", operands["inputs"], shape.batch * shape.n_tokens * shape.columns)
                shape, operands = replace(shape, input_type="f32"), operands | wide
            if shape.weight_type == "f16":
                wide = self._widened("weights", operands["weights"], shape.batch * shape.n_rows * shape.columns)
                shape, operands = replace(shape, weight_type="f32"), operands | wide
        arguments = operands | {"scratchpad": self.scratchpad}
        self.graph.steps.append(HostStep("oneDNN matmul", MatmulCall(shape, self.pad_bytes), arguments))

    def _widened(self, name: str, halves: Pointer, count: int) -> dict[str, Pointer]:
        """Most CPU engines take no FP16."""
        wide = _scratch(f"wide {name}", 2 * halves.buffer.nbytes)
        convert(self.graph, Strided(halves, F16, 0, 0), Strided(wide, F32, 0, 0), (1, 1, count))
        return {name: wide}

    def _place_results(
        self,
        piece: Piece,
        block: Block,
        chunk: dict[str, Argument],
        n_rows: int,
        results: Pointer,
        factors: Pointer,
        out: Pointer,
    ) -> None:
        product, matrix = self.product, self.product.matrix
        n_places = block.n_places if self.sources else min(block.n_places, product.out.count - block.first_place)
        self.graph.launch(
            tile_kernel("place_results"),
            n_places * n_rows // 16,
            256,
            False,
            results=results,
            factors=factors,
            **chunk,
            size=block.tile,
            sources=self.sources and self.sources.at(4 * block.first_place),
            affine=matrix.affine and matrix.affine.at(4 * piece.slab.first_row),
            affine_stride=matrix.padded_rows if matrix.affine else 0,
            out=out,
            out_stride=product.out.stride,
            accumulate=product.accumulate,
        )
