"""Restates steps with their symbolic sizes as the examples, which is what choices are made on."""

from collections.abc import Sequence
from dataclasses import replace

from kernelwise.core.arrays.sizes import example, is_symbolic
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View


def example_steps(steps: Sequence[Step]) -> list[Step]:
    buffers: dict[Buffer, Buffer] = {}

    def of_view(view: View) -> View:
        if (old := view.buffer) not in buffers:
            buffers[old] = replace(old, operand=old.operand.at_example())
        return example(view)._replace(buffer=buffers[old])

    def of_step(step: Step) -> Step:
        origins, options = step.origins, step.options
        if not step.expr and is_symbolic(*step.call.options.values()):
            written = {name: example(value) for name, value in step.call.options.items()}
            origins = replace(step.call, options=written), *origins[1:]
            options = options and {name: example(value) for name, value in options.items()}
        inputs, outputs = (tuple(map(of_view, views)) for views in (step.inputs, step.outputs))
        return step._replace(inputs=inputs, outputs=outputs, origins=origins, options=options)

    return [*map(of_step, steps)]
