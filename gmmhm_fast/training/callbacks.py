"""`Callback`: hooks inside the training step."""

from torch import Tensor

from gmmhm_fast.models.classifier import Classifier
from gmmhm_fast.training.batches import TrainingBatch


class Callback:
    """Hooks that run inside the training step. The base class does nothing.

    On a GPU, `transform_batch` and `after_optimizer_step` are captured in the step's CUDA graph, so their Python code
    runs only during the warm-up and the capture. They must keep static shapes, read no tensor's value on the host,
    draw random numbers from torch's default generator (which is seeded every epoch), and keep all their state in the
    tensors of `state_dict`, updated in place.

    Example:
        >>> class AverageBias(Callback):
        ...     def initialize_state(self, model):
        ...         self.average = model.head.classifier.bias.detach().clone()
        ...     def after_optimizer_step(self, model):
        ...         self.average.lerp_(model.head.classifier.bias, 0.01)
        ...     def state_dict(self):
        ...         return {"average": self.average}
        >>> Trainer(config, "run", callbacks={"average_bias": AverageBias()}).fit()
    """

    def initialize_state(self, model: Classifier) -> None:
        """Allocate the state for `model`, the trainable part of the network. Called once, before any resume."""

    def transform_batch(self, batch: TrainingBatch) -> TrainingBatch:
        """Return the batch to train on. The tensors of `batch` must not be modified in place."""
        return batch

    def after_optimizer_step(self, model: Classifier) -> None:
        """Called after every update of the weights, with gradients disabled."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state's tensors, not copies.

        The checkpoint stores them. They are restored in place on resume, and after the warm-up steps.
        """
        return {}
