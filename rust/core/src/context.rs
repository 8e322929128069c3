//! The local context (equation 10): the mean distance over a square of pixel pairs with equal displacement.
//!
//! ```text
//! d₅ₓ₅(ij, uv) = 1/n · Σ over a, b in -2..=2 of  d((i + a, j + b), (u + a, v + b))
//! ```
//!
//! Only the n pairs that are inside both images count. The mean is rounded to the nearest integer, halves upwards.
//! The sum separates into a horizontal and a vertical one, and so does n.

use std::ops::Range;

use crate::{
    band::{Band, compute_shift},
    lanes::Lanes,
    params::Problem,
    plane::{Column, Layout, Planes, PlanesMut},
};

pub(crate) const MAX_CONTEXT: usize = 5;

/// Returns whether a context's sum, plus the addend of a [`Divisor`], fits in the lanes.
pub(crate) fn fits_in_lanes<V: Lanes>(problem: &Problem) -> bool {
    let side = 2 * problem.context_radius as u64 + 1;
    side == 1 || side * side * problem.threshold + side < V::MAX
}

/// Exact division by a count from 1 to 5, as the upper half of a product.
#[derive(Clone, Copy)]
pub(crate) struct Divisor<V> {
    addend: V,
    reciprocal: V,
}

impl<V: Lanes> Divisor<V> {
    /// Returns (addend, reciprocal). 2 and 4 divide `MAX + 1`. 1, 3 and 5 divide `MAX`, and adding 1 to the dividend
    /// compensates for the reciprocal's error.
    fn compute_terms(count: usize) -> (u64, u64) {
        let addend = count as u64 % 2;
        (addend, (V::MAX + 1 - addend) / count.max(1) as u64)
    }

    /// Returns a divisor for each row count. Their quotients are 1 too high, which `HorizontalSum::compute_mean` rounds.
    pub fn build_row_divisors(isa: V::Isa) -> [Self; MAX_CONTEXT + 1] {
        std::array::from_fn(|count| {
            let (addend, reciprocal) = Self::compute_terms(count);
            Self { addend: V::splat(isa, addend + count as u64), reciprocal: V::splat(isa, reciprocal) }
        })
    }

    #[inline(always)]
    fn divide(&self, dividend: V) -> V {
        // SAFETY: a reference is valid for reads. A hoisted load would be widened and narrowed again at each use.
        dividend.wrapping_add(self.addend).mul_high(unsafe { std::ptr::read_volatile(&self.reciprocal) })
    }
}

/// The horizontal taps of a context, for one chunk of a plane.
pub(crate) struct HorizontalSum<V> {
    /// Each tap's element offset in its own plane.
    starts: [usize; MAX_CONTEXT],
    /// All ones in the lanes in which a tap is inside both images.
    masks: [V; MAX_CONTEXT],
    divisor: Divisor<V>,
}

impl<V: Lanes> HorizontalSum<V> {
    /// The pair that is `step` to the right of an index is at `index + get_shift(step)` in its own plane, and it counts
    /// if `is_inside(index, step)`.
    pub fn new(
        isa: V::Isa,
        layout: Layout,
        chunk: usize,
        radius: usize,
        get_shift: impl Fn(isize) -> isize,
        is_inside: impl Fn(isize, isize) -> bool,
    ) -> Self {
        let get_step = |tap: usize| tap.cast_signed() - radius.cast_signed();
        let is_counted = |index: usize, tap: usize| tap <= 2 * radius && is_inside(index.cast_signed(), get_step(tap));
        let get_terms =
            |index| Divisor::<V>::compute_terms((0..MAX_CONTEXT).filter(|&tap| is_counted(index, tap)).count());
        Self {
            starts: std::array::from_fn(|tap| {
                layout.get_column_start::<V>(chunk.cast_signed() + get_shift(get_step(tap)))
            }),
            masks: std::array::from_fn(|tap| {
                layout.build_vector(isa, chunk, |index| V::MAX * u64::from(is_counted(index, tap)))
            }),
            divisor: Divisor {
                addend: layout.build_vector(isa, chunk, |index| get_terms(index).0),
                reciprocal: layout.build_vector(isa, chunk, |index| get_terms(index).1),
            },
        }
    }

    /// Passes the sum of each of `rows` to `sink`, with its position in `rows`. `get_plane(tap)` is each tap's plane.
    #[inline(always)]
    pub fn sum_rows<'a, const SIDE: usize>(
        &self,
        get_plane: impl Fn(usize) -> &'a [V],
        rows: Range<usize>,
        mut sink: impl FnMut(usize, V),
    ) {
        let get_column =
            inlined!(|tap: usize| Column::new(get_plane(tap), self.starts[tap] + rows.start * V::LANES, rows.len()));
        let columns: [_; SIDE] = std::array::from_fn(get_column);
        let masks = self.masks;
        for row in 0..rows.len() {
            // SAFETY: each column was created with this many rows.
            let load = inlined!(|tap: usize| unsafe { columns[tap].get(row) });
            let mut sum = load(SIDE / 2);
            for left in 0..SIDE / 2 {
                let right = SIDE - 1 - left;
                sum = sum.wrapping_add(load(left).and(masks[left]).wrapping_add(load(right).and(masks[right])));
            }
            sink(row, sum);
        }
    }

    /// Returns the doubled mean, given the doubled sum over a context. `even_mask` is `MAX - 1`.
    #[inline(always)]
    pub fn compute_mean(&self, sum: V, row_divisor: &Divisor<V>, even_mask: V) -> V {
        row_divisor.divide(self.divisor.divide(sum)).and(even_mask)
    }
}

/// Running sums over the source rows: each row's horizontal sums are added once, and subtracted later.
///
/// Pairs with equal displacement lie on a diagonal, v - j. Each chunk keeps its diagonals in a ring buffer of `period`
/// slots, so that nothing moves from one row to the next.
pub(crate) struct RunningSums<V> {
    problem: Problem,
    period: usize,
    /// The horizontal sums, for each row in the context and each source column.
    row_sums: Planes<V>,
    /// Their total, for each source column.
    totals: Planes<V>,
    /// For each source column and chunk.
    horizontal_sums: Vec<HorizontalSum<V>>,
    row_divisors: [Divisor<V>; MAX_CONTEXT + 1],
    /// The number of rows in the context, for each source row and allowed index.
    row_counts: Vec<Vec<u8>>,
}

impl<V: Lanes> RunningSums<V> {
    pub fn new(isa: V::Isa, problem: Problem, band: &Band) -> Self {
        let (layout, radius) = (band.layout, problem.context_radius);
        let (x_axis, y_axis) = (problem.x_axis(), problem.y_axis());
        let width = x_axis.source_length;
        let build_sum = |i: usize, chunk| {
            let origin = band.columns[i].origin.cast_signed();
            let get_shift = |step| compute_shift(&band.columns, i, i.saturating_add_signed(step).min(width - 1));
            let is_inside = |index, step| x_axis.contains_pair(i.cast_signed() + step, origin + index + step);
            HorizontalSum::new(isa, layout, chunk, radius, get_shift, is_inside)
        };
        let count_rows = |j: usize| {
            band.rows[j]
                .get_labels()
                .map(|v| y_axis.count_context_pairs(j.cast_signed(), v.cast_signed()) as u8)
                .collect()
        };
        let period = layout.height + radius;
        Self {
            problem,
            period,
            row_sums: Planes::new(isa, (2 * radius + 1) * width, layout.chunk_count * period),
            totals: Planes::new(isa, width, layout.chunk_count * period),
            horizontal_sums: (0..width)
                .flat_map(|i| (0..layout.chunk_count).map(move |chunk| build_sum(i, chunk)))
                .collect(),
            row_divisors: Divisor::build_row_divisors(isa),
            row_counts: (0..y_axis.source_length).map(count_rows).collect(),
        }
    }

    /// Returns the memory that it needs, in vectors.
    pub fn count_vectors(problem: &Problem, layout: Layout) -> usize {
        let plane_count = 2 * problem.context_radius + 2;
        problem.source.width
            * layout.chunk_count
            * (plane_count * (layout.height + problem.context_radius) + 2 * MAX_CONTEXT)
    }

    /// Returns the slot of label v of source row j.
    fn get_slot(&self, j: usize, v: usize) -> usize {
        (v.cast_signed() - j.cast_signed()).rem_euclid(self.period.cast_signed()).cast_unsigned()
    }

    /// Returns the addresses that `add_row` will access for source row `j`, from column `i` onwards.
    pub fn get_prefetch_addresses(&self, j: usize, i: usize) -> [*const V; 2] {
        let oldest = j % (2 * self.problem.context_radius + 1) * self.problem.source.width;
        [self.row_sums.get(oldest + i).as_ptr(), self.totals.get(i).as_ptr()]
    }

    /// Replaces the oldest row in the sums of `columns` by source row `j`. Row 0 resets the sums, and a row beyond the
    /// last adds nothing. `get_distances(i)` is the plane of pixel (i, j).
    #[inline(never)]
    pub fn add_row<'a, const SIDE: usize>(
        &mut self,
        isa: V::Isa,
        band: &Band,
        j: usize,
        columns: Range<usize>,
        get_distances: impl Fn(usize) -> &'a [V],
    ) {
        let (first_slot, length) = band.rows.get(j).map_or((0, 0), |span| (self.get_slot(j, span.origin), span.length));
        vectorized!(isa, {
            let (period, chunk_count, zero) = (self.period, band.layout.chunk_count, V::splat(isa, 0));
            let width = self.problem.source.width;
            for i in columns {
                if j == 0 {
                    self.totals.get_mut(i).fill(zero);
                    (0..SIDE).for_each(|row| self.row_sums.get_mut(row * width + i).fill(zero));
                }
                let get_column = inlined!(|tap: usize| (i + tap).saturating_sub(SIDE / 2).min(width - 1));
                let planes: [_; SIDE] = std::array::from_fn(inlined!(|tap| get_distances(get_column(tap))));
                let (sums, totals) = (self.row_sums.get_mut(j % SIDE * width + i), self.totals.get_mut(i));
                for (chunk, horizontal_sum) in self.horizontal_sums[i * chunk_count..][..chunk_count].iter().enumerate()
                {
                    let (sums, totals) = (&mut sums[chunk * period..], &mut totals[chunk * period..]);
                    let replace = inlined!(|oldest: &mut V, total: &mut V, sum: V| {
                        *total = total.wrapping_add(sum.wrapping_sub(std::mem::replace(oldest, sum)));
                    });
                    for (slot, rows) in split_at_wraparound(first_slot, 0..length, period) {
                        let (sums, totals) = (&mut sums[slot..][..rows.len()], &mut totals[slot..][..rows.len()]);
                        let sink = inlined!(|row: usize, sum| replace(&mut sums[row], &mut totals[row], sum));
                        horizontal_sum.sum_rows::<SIDE>(|tap| planes[tap], rows, sink);
                    }
                    for row in first_slot + length..first_slot + period {
                        let slot = if row < period { row } else { row - period };
                        replace(&mut sums[slot], &mut totals[slot], zero);
                    }
                }
            }
        })
    }

    /// Writes the means of `columns` of source row `j` to consecutive planes of `output`, with `band_masks` applied.
    #[inline(never)]
    pub fn write_means(&self, band: &Band, j: usize, columns: Range<usize>, band_masks: &[V], output: PlanesMut<V>) {
        let (isa, span, layout) = (band_masks[0].isa(), &band.rows[j], band.layout);
        let runs = split_at_wraparound(self.get_slot(j, span.get_labels().start), 0..span.allowed.len(), self.period);
        vectorized!(isa, {
            let even_mask = V::splat(isa, V::MAX - 1);
            for (i, plane) in columns.zip(output.vectors.chunks_exact_mut(output.stride)) {
                for chunk in 0..layout.chunk_count {
                    let horizontal_sum = &self.horizontal_sums[i * layout.chunk_count + chunk];
                    let band_mask = band_masks[i * layout.chunk_count + chunk];
                    let totals = &self.totals.get(i)[chunk * self.period..];
                    let means = &mut plane[layout.get_range(chunk, &span.allowed)];
                    for (slot, rows) in runs.clone() {
                        let sums = totals[slot..].iter().zip(&self.row_counts[j][rows.clone()]);
                        for (mean, (&sum, &row_count)) in means[rows].iter_mut().zip(sums) {
                            let row_divisor = &self.row_divisors[usize::from(row_count)];
                            *mean = horizontal_sum.compute_mean(sum, row_divisor, even_mask).or(band_mask);
                        }
                    }
                }
            }
        })
    }
}

/// Splits `rows`, which start at `first_slot` of a ring buffer, into two contiguous runs, each with its first slot.
#[inline(always)]
fn split_at_wraparound(first_slot: usize, rows: Range<usize>, period: usize) -> [(usize, Range<usize>); 2] {
    let wraparound = rows.end.min(period - first_slot);
    [(first_slot, rows.start..wraparound), (0, wraparound..rows.end)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{InstructionSet, isa::Isa, lanes::CostVector};

    #[test]
    fn divisor_is_exact_for_every_16_bit_dividend() {
        fn check_divisors<S: Isa>(isa: S) {
            for (count, divisor) in Divisor::<CostVector<S, u16>>::build_row_divisors(isa).iter().enumerate().skip(1) {
                for x in 0..65_535 - count as u64 {
                    assert_eq!(divisor.divide(Lanes::splat(isa, x)).get_lane(0), x / count as u64 + 1, "{x} / {count}");
                }
            }
        }
        with_isa!(InstructionSet::detect_best(), isa => check_divisors(isa));
    }
}
