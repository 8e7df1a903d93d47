"""The callback that certifies a LightningModule of your own."""
