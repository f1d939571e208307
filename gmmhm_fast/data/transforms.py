"""The parameters of preprocessing and augmentation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preprocessing:
    """Resize the whole image to [3, size, size], then normalise it as (x - mean) / std, with x in [0, 1].

    Attributes:
        size: The output height and width, in [1, 8192].
        mean: One mean per RGB channel. The default is ImageNet's.
        std: One positive standard deviation per RGB channel. The default is ImageNet's.

    Example:
        >>> Preprocessing(size=224).max_cached_side
        336
    """

    size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or not 1 <= self.size <= 8192:
            raise ValueError(f"the image size must be an integer in [1, 8192], not {self.size!r}")
        for name in ("mean", "std"):  # JSON deserialises them as lists
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise ValueError(f"mean={self.mean} and std={self.std} must have 3 values each, and std must be positive")

    @property
    def max_cached_side(self) -> int:
        """The maximum height and width of a cached image. A crop of at least 44% of its area is not upsampled."""
        return self.size * 3 // 2

    @property
    def gain(self) -> tuple[float, ...]:
        """The per-channel factor that normalises a uint8 pixel in one multiply-add: pixel * gain + bias."""
        return tuple(1 / (255 * std) for std in self.std)

    @property
    def bias(self) -> tuple[float, ...]:
        """The per-channel offset; see `gain`."""
        return tuple(-mean / std for mean, std in zip(self.mean, self.std, strict=True))


@dataclass(frozen=True)
class Augmentation:
    """A random resized crop, with 3/4 to 4/3 of the image's aspect ratio, and a random horizontal flip.

    Attributes:
        min_scale: The minimum crop area as a fraction of the image's, in (0, 1].
        flip: Whether to flip with probability 0.5.

    Example:
        >>> loader = dataset.loader(rows, batch_size=64, augmentation=Augmentation(min_scale=0.5, flip=False))
    """

    min_scale: float = 0.08
    flip: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.min_scale <= 1:
            raise ValueError(f"min_scale must be in (0, 1], not {self.min_scale}")
