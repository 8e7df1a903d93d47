"""The same modules for the Trainer of `lightning.pytorch`, which refuses the other package's."""

from lightning.pytorch import LightningModule

from itgen.lightning.certify.callback import Certify
from itgen.lightning.monitor import Monitor
from itgen.lightning.pacbayes import PacBayesHooks
from itgen.lightning.sgld import SGLDHooks

__all__ = ["Certify", "Monitor", "PacBayesModule", "SGLDModule"]


class SGLDModule(SGLDHooks, LightningModule):  # type: ignore[misc]
    """Runs an `Accountant` under the Trainer of `lightning.pytorch`.

    Its arguments and methods are those of `itgen.lightning.SGLDModule`.

    Examples:
        >>> from lightning.pytorch import Trainer
        >>> from itgen.lightning.unified import SGLDModule
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> model = nn.Linear(2, 2)
        >>> optimizer = itgen.SGLD(model.parameters(), lr=1.0, noise_std=0.05, seed=0)
        >>> accountant = itgen.Accountant(
        ...     model, optimizer, TensorDataset(x, y), loss_fn=F.cross_entropy, clip_norm=1.0
        ... )
        >>> Trainer(max_epochs=-1, barebones=True).fit(SGLDModule(accountant, steps=2))
        >>> optimizer.steps
        2
    """


class PacBayesModule(PacBayesHooks, LightningModule):  # type: ignore[misc]
    """Runs a PAC-Bayes `Learner` under the Trainer of `lightning.pytorch`.

    Its arguments and methods are those of `itgen.lightning.PacBayesModule`.

    Examples:
        >>> from lightning.pytorch import Trainer
        >>> from itgen.lightning.unified import PacBayesModule
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> learner = itgen.pacbayes.Learner(itgen.pacbayes.SignNetwork(2), (x, y))
        >>> Trainer(max_epochs=-1, barebones=True).fit(PacBayesModule(learner, steps=2))
        >>> learner.steps
        2
    """
