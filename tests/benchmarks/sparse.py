"""The paper's ResNet-20 of double width on 128 images, and the projection of its VGG-19."""

import itertools

import kzoo
from tests.benchmarks.measure import measure, measure_fit


def time_step(sparsifier):
    recipe = kzoo.recipes.cifar_safe()
    steps = recipe.train.steps
    model = recipe.override({"model.sparsifier": sparsifier, "model.steps": steps}).build()
    model.steps_done.assign(steps // 2)
    model.optimizer.iterations.assign(steps // 2)
    x, y = recipe.model.random_batch(128)
    return measure_fit(model, (x, y), repeats=9)


def time_pytorch_step():
    """One dense step of the same network in plain PyTorch. SAFE's has two gradients."""
    import torch
    from torch import nn

    def build_conv_norm(inputs, outputs, size, stride):
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.first, self.second = (
                build_conv_norm(inputs, outputs, 3, stride),
                build_conv_norm(outputs, outputs, 3, 1),
            )
            self.shortcut = (
                build_conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
            )

        def forward(self, x):
            return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

    blocks = itertools.starmap(Block, itertools.pairwise([32] * 4 + [64] * 3 + [128] * 3))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    placement = {"device": torch.accelerator.current_accelerator(True) or "cpu"}
    layout = {"memory_format": torch.channels_last}
    network = nn.Sequential(build_conv_norm(3, 32, 3, 1), nn.ReLU(), *blocks, *head).to(
        **placement, **layout
    )
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    x, y = torch.randn(128, 3, 32, 32).to(**layout), torch.randint(10, (128,))

    def train_step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(x.to(**placement)), y.to(**placement))
        loss.backward()
        optimizer.step()
        return loss.item()

    return measure(train_step, repeats=9)


def time_projection():
    from keras import ops

    pruner = kzoo.recipes.cifar_vgg_safe().build(compile=False).pruner
    return measure(
        lambda: ops.convert_to_numpy(pruner.project_kernels(pruner.target_counts)[0][-1]),
        9,
    )


def time_pytorch_projection():
    import torch
    from torch.nn.utils import prune

    network = kzoo.recipes.cifar_vgg_safe().build(compile=False).network
    kernels = [torch.tensor(v.numpy()) for v in network.weights if v.name == "kernel"]

    def project():
        modules = [torch.nn.ParameterDict({"weight": torch.nn.Parameter(x)}) for x in kernels]
        named = [(module, "weight") for module in modules]
        prune.global_unstructured(named, prune.L1Unstructured, amount=0.95)

    return measure(project, repeats=3)


WORKLOADS = {
    "safe-step": lambda: time_step("safe"),
    "gmp-step": lambda: time_step("gmp"),
    "resnet-step-torch": time_pytorch_step,
    "projection": time_projection,
    "projection-torch": time_pytorch_projection,
}
