//! Bands that are centered on a flow.
//!
//! Source pixel p has a center c(p), which is an integer displacement, and every plane has the same size,
//! (2·rx + 1) × (2·ry + 1). Index q of p's plane is the target pixel p + c(p) + q - r. The solvers' *label* for it is
//! p + q, so the centers affect only the local distances and the step between the labels of two neighbors.
//!
//! Neighboring bands need not overlap, so the smoothness term is truncated at a discontinuity penalty. This also
//! bounds every normalized message, whatever the image size.

use crate::{
    band::{Band, Pixel, Step},
    distance::Tile,
    image::Image,
    interleaved::{BlockStart, InterleavedTarget},
    lanes::Lanes,
    params::Problem,
    plane::{Label, Layout, PlanesMut},
    sad::{accumulate_distances, broadcast_pixel, compute_block_distances, for_word_groups},
};

/// The centers of a source's bands, as `[x, y]` displacements in row-major order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Centers<'a> {
    pub displacements: &'a [[i32; 2]],
    pub width: usize,
    /// The row of the whole source image at which this part of it starts.
    pub first_row: usize,
    /// The doubled local distance of a label that is outside the target.
    pub outside_cost: u64,
}

impl Centers<'_> {
    /// Adds c(`sender`) - c(`receiver`) to the label step or the index shift between the two pixels.
    #[inline(always)]
    pub fn add_difference(&self, step: Step, sender: Pixel, receiver: Pixel) -> Step {
        let [from, to] = [sender, receiver].map(|(i, j)| self.displacements[j * self.width + i]);
        (step.0 + from[0] as isize - to[0] as isize, step.1 + from[1] as isize - to[1] as isize)
    }

    /// Returns the target position that a label of pixel (`i`, `j`) stands for, in a band of radius `band`.
    #[inline(always)]
    pub fn get_position(&self, (i, j): Pixel, (u, v): Label, band: [usize; 2]) -> [i32; 2] {
        let [x, y] = self.displacements[j * self.width + i];
        [x + u as i32 - band[0] as i32, y + (self.first_row + v) as i32 - band[1] as i32]
    }

    /// Applies `get_position` to labels in row-major order.
    pub fn convert_labels(&self, labels: &[Label], band: [usize; 2]) -> Vec<[i32; 2]> {
        let mut positions = Vec::with_capacity(labels.len());
        for (j, row) in labels.chunks_exact(self.width).enumerate() {
            positions.extend(row.iter().enumerate().map(|(i, &label)| self.get_position((i, j), label, band)));
        }
        positions
    }
}

/// Writes `plane` to `output`, translated so that `shift` becomes at most 1 on each axis, and returns the remaining
/// shift. The message is unchanged: a cost that leaves the plane is out of a constrained message's range, and an
/// unconstrained message reaches it through the border, at `penalty` per unit.
#[cold]
#[inline(never)]
pub(crate) fn reduce_shift<V: Lanes>(
    band: &Band,
    plane: &[V],
    shift: Step,
    penalty: Option<u64>,
    output: &mut [V],
) -> Step {
    let Layout { width, height, .. } = band.layout;
    let remainder = (shift.0.signum(), shift.1.signum());
    let (costs, output) = (V::as_elements(plane), V::as_elements_mut(output));
    output.fill(V::to_element(V::MAX));
    let translate = |index: usize, offset: isize, length: usize| {
        let unclamped = index.cast_signed() + offset;
        let clamped = unclamped.clamp(0, length.cast_signed() - 1);
        (clamped.cast_unsigned(), clamped.abs_diff(unclamped) as u64)
    };
    for row in 0..height {
        let (new_row, excess_y) = translate(row, shift.1 - remainder.1, height);
        for column in 0..width {
            let (new_column, excess_x) = translate(column, shift.0 - remainder.0, width);
            let excess = excess_x + excess_y;
            if excess == 0 || penalty.is_some() {
                let cost = costs[band.get_element_offset::<V>(column, row)].into() + excess * penalty.unwrap_or(0);
                let element = &mut output[band.get_element_offset::<V>(new_column, new_row)];
                *element = V::to_element(cost.min((*element).into()));
            }
        }
    }
    remainder
}

/// One chunk of the planes that start at one target column.
struct WindowChunk<V> {
    start: BlockStart,
    /// All ones in the lanes that are inside the target.
    inside_mask: V,
    /// All ones in the other lanes.
    outside_mask: V,
}

/// Local distances over centered bands.
pub(crate) struct CenteredDistances<V: Lanes> {
    isa: V::Isa,
    problem: Problem,
    layout: Layout,
    target: InterleavedTarget,
    /// The first target row that is loaded.
    first_row: usize,
    /// For each origin from `-layout.width` to the target's width, and each chunk.
    chunks: Vec<WindowChunk<V>>,
}

impl<V: Lanes> CenteredDistances<V> {
    pub fn new(isa: V::Isa, problem: Problem, layout: Layout) -> Self {
        let target_width = problem.target.width.cast_signed();
        let origins = -layout.width.cast_signed()..target_width + 1;
        let target = InterleavedTarget::new::<V>(layout, &problem, origins.clone());
        let build_chunk = |origin: isize, chunk: usize| {
            let is_inside = |index: usize| (0..target_width).contains(&(origin + index.cast_signed()));
            let inside_mask: V = layout.build_vector(isa, chunk, |index| V::MAX * u64::from(is_inside(index)));
            let start = target.get_block_start::<V>(origin + chunk.cast_signed());
            WindowChunk { start, inside_mask, outside_mask: V::splat(isa, V::MAX).wrapping_sub(inside_mask) }
        };
        let chunks = origins.flat_map(|origin| (0..layout.chunk_count).map(move |chunk| build_chunk(origin, chunk)));
        Self { isa, problem, layout, chunks: chunks.collect(), target, first_row: 0 }
    }

    /// Loads the rows of `target` that the bands cover.
    pub fn load_target(&mut self, target: Image, centers: Centers) {
        let (mut top, mut bottom) = (i32::MAX, i32::MIN);
        for (j, row) in centers.displacements.chunks_exact(centers.width).enumerate() {
            for &[_, y] in row {
                top = top.min(y + j as i32);
                bottom = bottom.max(y + j as i32);
            }
        }
        let (offset, radius) = (centers.first_row as i32, self.problem.band[1] as i32);
        let [top, bottom] = [top - radius, bottom + radius + 1]
            .map(|row| (row + offset).clamp(0, self.problem.target.height as i32) as usize);
        self.first_row = top;
        self.target.load_images(&[target.skip_rows(top)], bottom - top);
    }

    /// Fills consecutive planes of `output`. `band_masks` is `MAX` beyond the end of a row, for each chunk.
    #[inline(never)]
    pub fn fill_planes(&self, source: Image, centers: Centers, tile: Tile, band_masks: &[V], output: PlanesMut<V>) {
        let Tile { j, columns, .. } = tile;
        vectorized!(self.isa, {
            let (isa, layout, size) = (self.isa, self.layout, self.problem.target);
            let threshold = V::splat(isa, self.problem.threshold);
            let outside_cost = V::splat(isa, centers.outside_cost).min(threshold);
            for (i, plane) in columns.zip(output.vectors.chunks_exact_mut(output.stride)) {
                let [left, top] = centers.get_position((i, j), (i, j), self.problem.band);
                let origin_index =
                    (left as isize + layout.width.cast_signed()).clamp(0, (size.width + layout.width).cast_signed());
                let chunks = &self.chunks[origin_index.cast_unsigned() * layout.chunk_count..][..layout.chunk_count];
                for_word_groups!(self.problem.word_count, |first_word, W, ACCUMULATE| {
                    let words = source.get_words(i, j)[first_word..].first_chunk::<W>();
                    let pixel = broadcast_pixel::<V, W>(isa, words.expect("descriptors are padded to whole groups"));
                    for (chunk, (window, &band_mask)) in chunks.iter().zip(band_masks).enumerate() {
                        let fill = outside_cost.and(window.outside_mask).or(band_mask);
                        for (row, cost) in plane[layout.get_range(chunk, &(0..layout.height))].iter_mut().enumerate() {
                            let v = row.wrapping_add_signed(top as isize);
                            if v >= size.height {
                                *cost = outside_cost.or(band_mask);
                                continue;
                            }
                            let block =
                                self.target.load_block::<V, W>(isa, &window.start, v - self.first_row, first_word);
                            let sum = compute_block_distances::<V, W, true>(&block, &pixel);
                            let distances = accumulate_distances::<V, ACCUMULATE>(sum, *cost, threshold);
                            *cost = distances.and(window.inside_mask).or(fill);
                        }
                    }
                });
            }
        })
    }
}

/// Copies consecutive pixels of a cost volume, doubled and truncated at `threshold`, to the planes of `output`.
pub(crate) fn copy_cost_volume<V: Lanes>(band: &Band, costs: &[u16], threshold: u64, output: PlanesMut<V>) {
    let Layout { width, height, .. } = band.layout;
    for (costs, plane) in costs.chunks_exact(width * height).zip(output.vectors.chunks_exact_mut(output.stride)) {
        let plane = V::as_elements_mut(plane);
        plane.fill(V::to_element(V::MAX));
        for (row, costs) in costs.chunks_exact(width).enumerate() {
            for (column, &cost) in costs.iter().enumerate() {
                plane[band.get_element_offset::<V>(column, row)] = V::to_element(threshold.min(2 * u64::from(cost)));
            }
        }
    }
}
