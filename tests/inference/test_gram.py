import pytest
import torch

from cdvae_pyro.inference.gram import gram


@pytest.mark.parametrize("columns", [0, 1, 48, 49, 150])
def test_the_symmetric_product_is_the_plain_one(columns):
    rows = torch.randn(30, columns, generator=torch.Generator().manual_seed(0)).double()
    torch.testing.assert_close(gram(rows), rows.T @ rows)
