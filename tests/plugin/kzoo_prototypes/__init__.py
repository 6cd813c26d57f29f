"""An example third-party family: one learned mean image per class. It does not import Keras."""

import kzoo
from kzoo.cli.arguments import add_run_arguments
from kzoo.core.config import PictureModelConfig, Positive, PositiveCount
from kzoo.data import Data
from kzoo.registry import Command, Family
from kzoo.training.config import Monitor, Optimizer, Train


class PrototypesConfig(PictureModelConfig):
    num_classes: PositiveCount
    noise_std: Positive = 0.1

    @property
    def class_count(self):
        return self.num_classes


def digits_prototypes():
    """One mean image per digit."""
    return kzoo.Recipe(
        name="digits_prototypes",
        model=PrototypesConfig(image_size=8, image_channels=1, num_classes=10),
        data=Data(source="digits"),
        optimizer=Optimizer(learning_rate=0.1),
        train=Train(steps=30, batch_size=32, checkpoint_every_steps=30),
        monitor=Monitor(every_steps=30, samples=4),
    )


def print_class_count(args):
    """Print the number of classes of a run."""
    print(kzoo.load_run(args.run, args.best).recipe.model.class_count)


FAMILY = Family(
    name="prototypes",
    config=PrototypesConfig,
    model="kzoo_prototypes.model:Prototypes",
    recipes=[digits_prototypes],
    commands=[Command(name="classes", action=print_class_count, add_arguments=add_run_arguments)],
)
