"""From the ledger to the bounds."""
