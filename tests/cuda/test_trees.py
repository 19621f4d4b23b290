import pytest
from random_trees import check_growth


@pytest.mark.parametrize("seed", range(16))
def test_trees_grow_as_those_of_plain_objects_do(cuda, seed):
    backend = cuda()
    check_growth(backend.arrays, backend.trees, seed, levels=3)


@pytest.mark.parametrize(("seeds", "widths", "offers"), [(400, 40, 2), (60, 3, 19), (0, 35, 40)])
def test_trees_that_are_larger_than_the_kernels_tiles(cuda, seeds, widths, offers):
    backend, sizes = cuda(), {"seeds": [seeds], "depths": [19], "widths": [widths], "offers": [offers]}
    check_growth(backend.arrays, backend.trees, 1, levels=2, **sizes)
