import torch

from model.fast.duplicate_rows import build_deduplicated_head, find_duplicate_rows
from model.fast.linear import build_plain_linear


def test_find_duplicate_rows_marks_only_fully_equal_rows():
    matrix = torch.randn(3000, 4)
    matrix[500:2500] = matrix[500].clone()
    matrix[700, 3] += 1e-6
    among = torch.arange(3000) != 900
    expected = [row for row in range(500, 2500) if row not in (700, 900)]
    assert find_duplicate_rows(matrix, among).nonzero()[:, 0].tolist() == expected


def test_deduplicated_head_preserves_every_logit():
    weight, x = torch.randn(265, 8), torch.randn(2, 3, 8)
    weight[50:200] = weight[50].clone()
    row_counts = []

    def build_linear(unique_rows):
        row_counts.append(len(unique_rows))
        return build_plain_linear(unique_rows)

    head = build_deduplicated_head(weight, build_linear, "cpu")
    assert row_counts == [128]  # 116, padded
    torch.testing.assert_close(head(x), x @ weight.T)
