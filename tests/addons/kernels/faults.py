"""Callbacks that break a kernel, make sure that the kernels run, or lower a limit."""

from lightning.pytorch import Callback


class BreaksAKernel(Callback):
    """On the last rank, attention's gradient forgets to scale up what dropout has kept."""

    def setup(self, trainer, module, stage):
        from lockstep.addons.kernels.attention import Attention

        backward = Attention.backward
        if trainer.global_rank == trainer.world_size - 1:
            Attention.backward = lambda self, *tensors: backward(self, *tensors[:-1], tensors[-1]._replace(boost=1.0))


class NoTorchLayers(Callback):
    """Fails if torch runs a layer of any encoder after the trial, in training or in validation."""

    def on_train_start(self, trainer, module):
        self.layer = type(module.network.encoder.model.encoder.layer[0])
        self.forward, self.layer.forward = self.layer.forward, self.refuse

    def refuse(self, *_, **__):
        raise AssertionError("torch ran a layer")

    def on_train_end(self, trainer, module):
        self.layer.forward = self.forward


class SmallGraphs(Callback):
    """In training, a pack of more than 128 tokens is too large to be captured."""

    def on_train_start(self, *_):
        from lockstep.addons.kernels import graphs

        self.graphs, self.limit, graphs.MAX_TOKENS = graphs, graphs.MAX_TOKENS, 128

    def on_train_end(self, *_):
        self.graphs.MAX_TOKENS = self.limit
