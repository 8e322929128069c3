"""The warping methods as the paper's equations state them, with no regard for speed.

Labels are flattened in row-major order, and every smoothness term is a full table over pairs of labels.
"""

import itertools

import numpy as np

RIGHT, DOWN, LEFT, UP = (1, 0), (0, 1), (-1, 0), (0, -1)


def get_identity_positions(source_length, target_length):
    return ((np.arange(source_length) + 0.5) * target_length // source_length).astype(int)


def make_grid(height, width):
    """Return each pixel's (x, y)."""
    return np.dstack(np.indices((height, width))[::-1])


def compute_chain_costs(costs, tables):
    """Return the minimum cost of a chain up to each of its pixels, for each label."""
    totals = [costs[0]]
    for cost, table in zip(costs[1:], tables, strict=False):
        totals.append(cost + (totals[-1][:, None] + table).min(0))
    return np.array(totals)


class GridProblem:
    """The tree and graph methods. Subclasses set `distances`, (H, W, labels), and define `get_smoothness`."""

    @property
    def height(self):
        return self.distances.shape[0]

    @property
    def width(self):
        return self.distances.shape[1]

    def get_smoothness(self, pixel, step, constrained):
        """Return T[w', w] for `pixel`, (x, y), with the label w', and its neighbor at `step` with the label w."""
        raise NotImplementedError

    def get_row_tables(self, y, constrained):
        return [self.get_smoothness((x, y), RIGHT, constrained) for x in range(self.width - 1)]

    def get_column_tables(self, x, constrained):
        return [self.get_smoothness((x, y), DOWN, constrained) for y in range(self.height - 1)]

    def sum_edges(self, labels, step, constrained):
        """Return the smoothness along `step` of labelings (..., H, W), for each column: (..., W)."""
        totals = np.zeros((*labels.shape[:-2], self.width))
        for y, x in np.ndindex(self.height - step[1], self.width - step[0]):
            table = self.get_smoothness((x, y), step, constrained)
            totals[..., x] += table[labels[..., y, x], labels[..., y + step[1], x + step[0]]]
        return totals

    def compute_grid_energy(self, labels, constrained):
        """Equation 3, for labelings (..., H, W)."""
        data = self.distances[np.arange(self.height)[:, None], np.arange(self.width), labels].sum((-2, -1))
        return data + sum(self.sum_edges(labels, step, constrained).sum(-1) for step in (RIGHT, DOWN))

    def get_tree_distances(self, constrained):
        return self.distances

    def compute_stem_costs(self, constrained):
        """Equations 7 and 8: each pixel's cost with both of its branches."""
        rows = []
        for y, row in enumerate(self.get_tree_distances(constrained)):
            tables = self.get_row_tables(y, constrained)
            from_right = compute_chain_costs(row[::-1], [table.T for table in tables[::-1]])[::-1]
            rows.append(compute_chain_costs(row, tables) + from_right)
        return np.array(rows) - np.where(np.isinf(self.distances), 0, self.distances)

    def compute_tree_energies(self, constrained):
        stems = self.compute_stem_costs(constrained)
        chains = [compute_chain_costs(stems[:, x], self.get_column_tables(x, constrained)) for x in range(self.width)]
        return np.array([chain[-1].min() for chain in chains])

    def evaluate_stems(self, labels, constrained):
        """Return the energy of each column's tree, given the labels of its stem."""
        stems = np.take_along_axis(self.compute_stem_costs(constrained), labels[..., None], 2).sum((0, 2))
        return stems + self.sum_edges(labels, DOWN, constrained)

    def iterate_lower_bounds(self, constrained, cap, iterations):
        """TRW-S in half units, with a message in each direction of each edge, and the bound from its chains."""
        incoming = {step: np.zeros_like(self.distances) for step in (RIGHT, DOWN, LEFT, UP)}

        def split_belief(y, x):
            belief = self.distances[y, x] + sum(messages[y, x] for messages in incoming.values())
            return np.floor(belief) / 2, np.floor(belief) / 2 + np.modf(belief)[0]

        def minimize_chain(costs, tables):
            return compute_chain_costs(costs, [np.minimum(table, cap) for table in tables])[-1].min()

        pixels = list(np.ndindex(self.height, self.width))
        for _ in range(iterations):
            for sign in 1, -1:
                for y, x in pixels[::sign]:
                    for half, (dx, dy) in zip(split_belief(y, x), [(sign, 0), (0, sign)], strict=True):
                        if 0 <= x + dx < self.width and 0 <= y + dy < self.height:
                            costs = half - incoming[-dx, -dy][y, x]
                            table = np.minimum(self.get_smoothness((x, y), (dx, dy), constrained), cap)
                            incoming[dx, dy][y + dy, x + dx] = (costs[:, None] + table).min(0) - costs.min()
            halves = np.array([split_belief(y, x) for y, x in pixels]).reshape(self.height, self.width, 2, -1)
            rows = halves[:, :, 0] - incoming[RIGHT] - incoming[LEFT]
            columns = halves[:, :, 1] - incoming[DOWN] - incoming[UP]
            yield sum(minimize_chain(rows[y], self.get_row_tables(y, constrained)) for y in range(self.height)) + sum(
                minimize_chain(columns[:, x], self.get_column_tables(x, constrained)) for x in range(self.width)
            )


def tabulate_smoothness(u, v, rigid_step, penalty, constrained):
    """Return T between the labels with the coordinates `u` and `v`."""
    du, dv = np.abs(u - u[:, None] - rigid_step[0]), np.abs(v - v[:, None] - rigid_step[1])
    return np.where(constrained & ((du > 1) | (dv > 1)), np.inf, penalty * (du + dv))


class Problem(GridProblem):
    """Every reference pixel is a label."""

    def __init__(self, probe, reference, threshold=178, penalty=10, warp_range=10, context=1, band=None):
        (height, width), (self.target_height, self.target_width) = probe.shape[:2], reference.shape[:2]
        self.penalty = penalty
        self.warp_range = warp_range
        self.v, self.u = np.divmod(np.arange(self.target_height * self.target_width), self.target_width)
        self._tables = {}
        pairs = np.abs(probe[:, :, None, None].astype(int) - reference).sum(-1)
        pairs = pairs if threshold is None else np.minimum(pairs, threshold)
        values, counts = np.pad(pairs, context // 2), np.pad(np.ones_like(pairs), context // 2)
        windows = [
            np.s_[y : y + height, x : x + width, y : y + self.target_height, x : x + self.target_width]
            for y, x in np.ndindex(context, context)
        ]
        total, count = sum(values[window] for window in windows), sum(counts[window] for window in windows)
        self.distances = ((2 * total + count) // (2 * count)).reshape(height, width, -1).astype(float)
        if band is not None:
            self.distances += self.compute_band_costs(band)

    def get_smoothness(self, pixel, step, constrained):
        if (step, constrained) not in self._tables:
            self._tables[step, constrained] = tabulate_smoothness(self.u, self.v, step, self.penalty, constrained)
        return self._tables[step, constrained]

    def compute_displacements(self):
        """Return the absolute x and y displacement of each pixel and label."""
        du = np.abs(self.u - get_identity_positions(self.width, self.target_width)[None, :, None])
        return du, np.abs(self.v - get_identity_positions(self.height, self.target_height)[:, None, None])

    def compute_band_costs(self, radius):
        """Return 0 for the labels within `radius`, a number or (x, y), and infinity for the others."""
        (du, dv), (radius_x, radius_y) = self.compute_displacements(), np.broadcast_to(radius, 2)
        return np.where((du > radius_x) | (dv > radius_y), np.inf, 0)

    def get_tree_distances(self, constrained):
        return self.distances if constrained else self.distances + self.compute_band_costs(self.warp_range)

    def to_labels(self, mapping):
        return mapping[..., 1] * self.target_width + mapping[..., 0]

    def compute_zow_costs(self, method):
        """Equation 4."""
        band_costs = self.compute_band_costs(self.warp_range if method == "zow" else 0)
        return self.distances + self.penalty * sum(self.compute_displacements()) + band_costs

    def minimize_strip_centers(self, costs):
        """Return the minimum of the chain of strip centers, given the `costs` of each column and center."""
        deformations = np.abs(np.arange(self.target_width) - np.arange(self.target_width)[:, None] - 1)
        table = np.where(deformations > 1, np.inf, self.height * self.penalty * deformations)
        return compute_chain_costs(costs, itertools.repeat(table))[-1].min()

    def compute_strip_costs(self, method):
        """Return 0 where a label, on the last axis, is within the strip around a center, and infinity elsewhere."""
        deviations = np.abs(self.u - np.arange(self.target_width)[:, None])
        return np.where(deviations > (self.warp_range if method == "fose" else 0), np.inf, 0)

    def evaluate_strips(self, labels, method):
        """Equation 6 for given labels, with the best centers for them."""
        data = np.take_along_axis(self.distances, labels[..., None], 2).sum()
        centers = self.minimize_strip_centers(self.compute_strip_costs(method).T[labels].sum(0))
        return data + self.sum_edges(labels, DOWN, True).sum() + centers

    def compute_energy(self, method):
        if method in ("none", "zow"):
            return self.compute_zow_costs(method).min(-1).sum()
        if method in ("tsdp", "ctsdp"):
            return self.compute_tree_energies(method == "ctsdp").mean()
        # Equation 6, which without a deviation is equation 5.
        strips, tables = self.compute_strip_costs(method), self.get_column_tables(0, True)
        columns = self.distances.swapaxes(0, 1)
        costs = [[compute_chain_costs(column + strip, tables)[-1].min() for strip in strips] for column in columns]
        return self.minimize_strip_centers(np.array(costs))


class CenteredProblem(GridProblem):
    """The labels are offsets from each pixel's center. `costs` has the shape (H, W, 2·ry + 1, 2·rx + 1)."""

    def __init__(self, costs, centers, penalty, discontinuity_penalty):
        self.distances = costs.reshape(*costs.shape[:2], -1).astype(float)
        self.window_wh = np.array(costs.shape[:1:-1])
        self.v, self.u = np.divmod(np.arange(self.window_wh.prod()), self.window_wh[0])
        self.centers = centers
        self.penalty = penalty
        self.discontinuity_penalty = discontinuity_penalty

    def get_smoothness(self, pixel, step, constrained):
        x, y = pixel
        rigid_step = self.centers[y, x] - self.centers[y + step[1], x + step[0]]
        table = tabulate_smoothness(self.u, self.v, rigid_step, self.penalty, constrained)
        return np.minimum(table, self.discontinuity_penalty)

    def to_labels(self, mapping):
        indices = mapping - make_grid(self.height, self.width) - self.centers + self.window_wh // 2
        return np.ravel_multi_index((indices[..., 1], indices[..., 0]), self.window_wh[::-1])


def sample_nearest(image, positions):
    """Return the descriptors at integer (x, y) positions, with the border replicated."""
    x, y = np.moveaxis(positions.clip(0, np.subtract(image.shape[1::-1], 1)), -1, 0)
    return image[y, x].astype(int)


def compute_cost_volume(probe, reference, centers, radius, threshold, outside_cost):
    """Return the local distances over centered bands."""
    offsets = make_grid(2 * radius[1] + 1, 2 * radius[0] + 1) - radius
    positions = (make_grid(*probe.shape[:2]) + centers)[:, :, None, None] + offsets
    distances = np.abs(probe[:, :, None, None] - sample_nearest(reference, positions)).sum(-1)
    is_inside = ((positions >= 0) & (positions < reference.shape[1::-1])).all(-1)
    return np.minimum(np.where(is_inside, distances, outside_cost), threshold)


def downsample(image):
    padded = np.pad(image.astype(int), [(0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)], "edge")
    return (sum(padded[y::2, x::2] for y, x in np.ndindex(2, 2)) + 2) // 4


def interpolate(start, end, fraction):
    return start + fraction * (end - start)


def sample_bilinear(field, positions):
    last_pixel = np.subtract(field.shape[1::-1], 1)
    positions = positions.clip(0, last_pixel).astype(np.float32)
    lower = positions.astype(int)
    upper, fractions = np.minimum(lower + 1, last_pixel), positions - lower.astype(np.float32)
    top, bottom = (
        interpolate(field[rows, lower[..., 0]], field[rows, upper[..., 0]], fractions[..., :1])
        for rows in (lower[..., 1], upper[..., 1])
    )
    return interpolate(top, bottom, fractions[..., 1:])


def refine_displacements(source, target, displacements):
    """Return the equiangular sub-pixel displacements, and the local distances."""
    grid = make_grid(*source.shape[:2])

    def compute_distances(source_offset, target_offset):
        differences = sample_nearest(source, grid + source_offset)
        return np.abs(differences - sample_nearest(target, grid + displacements + target_offset)).sum(-1)

    distances, refined = compute_distances(0, 0), displacements.astype(np.float32)
    for axis, unit in enumerate(np.eye(2, dtype=int)):
        lower, upper = (compute_distances(0, sign * unit) + compute_distances(-sign * unit, 0) for sign in (-1, 1))
        slope = np.maximum(lower, upper) - 2 * distances
        offsets = np.float32(lower - upper) / np.float32(2 * slope.clip(1))
        refined[..., axis] += np.where(slope > 0, offsets.clip(-0.5, 0.5), 0)
    return refined, distances


def smooth_field(field, reverse, decay):
    """Apply normalized convolution with an exponential kernel, weighted by forward-backward consistency."""
    positions = make_grid(*field.shape[:2]).astype(np.float32) + field
    errors = field + sample_bilinear(reverse, positions)
    weights = (0.36 / (0.36 + (errors**2).sum(-1))) ** 2 + 0.001
    is_inside = ((positions >= -0.5) & (positions <= np.subtract(field.shape[1::-1], 0.5))).all(-1)
    weights = np.where(is_inside, weights, 0.01)[..., None]
    sums = np.dstack([weights * field, weights])
    columns = sums.swapaxes(0, 1)
    for lines in columns, columns[::-1], sums, sums[::-1]:
        for index in range(1, len(lines)):
            lines[index] = interpolate(lines[index], lines[index - 1], decay)
    return sums[..., :2] / sums[..., 2:]


def compute_flows(source, target, threshold, max_displacement, solve):
    """Return the coarse-to-fine forward and backward flows, and the forward energy of the finest level.

    `solve(costs, centers)` returns the integer displacements and the energy of one strip.
    """
    pyramid = [(source.astype(int), target.astype(int))]
    while max(pyramid[-1][0].shape[:2]) > 32:
        pyramid.append(tuple(map(downsample, pyramid[-1])))
    fields, outside_cost = None, threshold
    for level, images in reversed(list(enumerate(pyramid))):
        grid = make_grid(*images[0].shape[:2])
        limit = np.float32(np.minimum(max_displacement, 2**14)) / 2**level
        radius = np.minimum((7, 7 if fields is None else 3 if level else 2), np.ceil(limit)).astype(int)
        max_center = np.ceil(limit) - radius
        strip_height = -(-len(grid) // -(-len(grid) // 64))
        strips = [np.s_[start : start + strip_height] for start in range(0, len(grid), strip_height)]
        refined, distances, energies = [], [], []
        for direction, pair in enumerate((images, images[::-1])):
            upsampled = 0 * grid if fields is None else 2 * sample_bilinear(fields[direction], grid / 2 - 0.25)
            centers = np.rint(upsampled).clip(-max_center, max_center).astype(int)
            costs = compute_cost_volume(*pair, centers, radius, threshold, outside_cost)
            displacements, strip_energies = zip(*(solve(costs[rows], centers[rows]) for rows in strips), strict=True)
            field, field_distances = refine_displacements(*pair, np.concatenate(displacements))
            refined.append(field)
            distances.append(np.minimum(field_distances, threshold))
            energies.append(sum(strip_energies))
        outside_cost = 3 * int(np.mean(distances)) // 2
        decay = 0.75 if level else 0.625
        fields = [smooth_field(*pair, decay).clip(-limit, limit) for pair in (refined, refined[::-1])]
    return *fields, energies[0]
