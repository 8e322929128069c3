//! Local distances: the cost plane of each pixel in a source row, over its band.
//!
//! ```text
//! d(ij, w) = min(τ, |X_ij - R_w|₁)
//! ```

use std::ops::Range;

use crate::{
    band::Band,
    centered::{CenteredDistances, copy_cost_volume},
    context::RunningSums,
    image::{Image, Size, Word},
    interleaved::{BlockStart, InterleavedTarget},
    isa::prefetch,
    lanes::Lanes,
    methods::Job,
    params::Problem,
    plane::{Layout, Planes, PlanesMut},
    sad::{PackedImages, accumulate_distances, broadcast_pixel, compute_block_distances, for_word_groups},
};

/// The number of source pixels that share each load of the target.
pub(crate) const TILE_WIDTH: usize = 32;

/// The number of source pixels that pass through the context's steps together, while their planes stay in the cache.
const STAGE_WIDTH: usize = 16;

/// The size of the part of a target that is assumed to stay in the L1 cache.
const L1_TARGET_BYTES: usize = 10 << 10;

/// Consecutive pixels of source row `j`, and the plane rows that are needed for them.
#[derive(Clone)]
pub(crate) struct Tile {
    pub j: usize,
    pub columns: Range<usize>,
    pub plane_rows: Range<usize>,
}

/// The data term of the solvers that work on cost planes.
pub(crate) struct LocalDistances<V: Lanes> {
    pixels: PixelDistances<V>,
    context: Option<Box<ContextBuffers<V>>>,
}

struct ContextBuffers<V> {
    sums: RunningSums<V>,
    /// The pixel distances of the last two stages.
    recent_planes: Planes<V>,
}

impl<V: Lanes> LocalDistances<V> {
    pub fn new(isa: V::Isa, problem: Problem, band: &Band) -> Self {
        let layout = band.layout;
        let target = if problem.is_centered() {
            Target::Centered(Box::new(CenteredDistances::new(isa, problem, layout)))
        } else if layout.width == problem.target.width {
            Target::FullWidth(PackedImages::new(
                isa,
                Layout { height: problem.target.height, ..layout },
                problem.word_count,
            ))
        } else {
            let target = InterleavedTarget::new::<V>(layout, &problem, 0..problem.target.width.cast_signed());
            let columns = band.columns.iter().flat_map(|span| span.origin..span.origin + layout.chunk_count);
            let starts = columns.map(|u| target.get_block_start::<V>(u.cast_signed())).collect();
            Target::Sliding(target, starts)
        };
        let context = (problem.context_radius > 0).then(|| {
            let recent_planes = Planes::new(isa, 2 * STAGE_WIDTH, layout.vector_count());
            Box::new(ContextBuffers { sums: RunningSums::new(isa, problem, band), recent_planes })
        });
        let band_masks = band.build_masks(isa);
        Self { pixels: PixelDistances { isa, problem, band: band.clone(), target, band_masks }, context }
    }

    /// Returns the memory that it needs, in vectors.
    pub fn count_vectors(problem: &Problem, layout: Layout) -> usize {
        let Size { width, height } = problem.target;
        let (sliding_width, window_count) = match problem.is_centered() {
            true => (width + layout.width, 4 * (width + layout.width)),
            false => (if layout.width == width { 0 } else { width }, 0),
        };
        let column_count = sliding_width * problem.batch_size + layout.chunk_count * V::LANES;
        let target = size_of::<Word>() * problem.word_count * column_count * height / size_of::<V>();
        let context = RunningSums::<V>::count_vectors(problem, layout) + 2 * STAGE_WIDTH * layout.vector_count();
        let masks = (problem.source.width + window_count) * layout.chunk_count;
        target + masks + if problem.context_radius > 0 { context } else { 0 }
    }

    pub fn load_targets(&mut self, job: &Job) {
        match &mut self.pixels.target {
            Target::FullWidth(target) => target.load_images(job.targets),
            Target::Sliding(target, _) => target.load_images(job.targets, self.pixels.problem.target.height),
            Target::Centered(_) if job.cost_volume.is_some() => {}
            Target::Centered(distances) => distances.load_target(job.targets[0], job.centers),
        }
    }

    /// Returns, for each chunk of source column `i`, 0 in the allowed lanes and `MAX` in the others.
    #[inline(always)]
    pub fn get_band_masks(&self, i: usize) -> &[V] {
        let chunk_count = self.pixels.band.layout.chunk_count;
        &self.pixels.band_masks[i * chunk_count..][..chunk_count]
    }

    /// Fills plane `first_plane + i` of `output` for each column i of a tile of at most `TILE_WIDTH` pixels.
    /// With a context, each column's source rows must be requested in order, from row 0.
    pub fn fill_tile(&mut self, job: &Job, tile: Tile, output: &mut Planes<V>, first_plane: usize) {
        let pixels @ PixelDistances { isa, problem, band, band_masks, .. } = &self.pixels;
        let (j, columns, width) = (tile.j, tile.columns.clone(), problem.source.width);
        let Some(ContextBuffers { sums, recent_planes }) = self.context.as_deref_mut() else {
            let output = output.skip_mut(first_plane + columns.start);
            if let Some(costs) = job.cost_volume {
                let label_count = band.layout.width * band.layout.height;
                let costs = &costs[(j * width + columns.start) * label_count..][..columns.len() * label_count];
                return copy_cost_volume(band, costs, problem.threshold, output);
            }
            if let Target::Centered(distances) = &pixels.target {
                return distances.fill_planes(job.source, job.centers, tile, band_masks, output);
            }
            let all_lanes = 0..band.layout.chunk_count * V::LANES / problem.batch_size;
            return match band.columns[columns].iter().all(|span| span.allowed == all_lanes) {
                true => pixels.fill_planes::<false>(job.source, tile, output, []),
                false => pixels.fill_planes::<true>(job.source, tile, output, []),
            };
        };
        let radius = problem.context_radius;
        let padded_columns = columns.start.saturating_sub(radius)..width.min(columns.end + radius);
        let get_slot = |i: usize| (i - padded_columns.start) % (2 * STAGE_WIDTH);
        // The context extends `radius` rows ahead, and a column is ready when `radius` more to its right are known.
        for row in if j == 0 { 0 } else { j + radius }..=j + radius {
            let mut next_column = columns.start;
            for start in padded_columns.clone().step_by(STAGE_WIDTH) {
                let end = padded_columns.end.min(start + STAGE_WIDTH);
                if let Some(span) = band.rows.get(row) {
                    let stage = Tile { j: row, columns: start..end, plane_rows: 0..span.length };
                    let addresses = sums.get_prefetch_addresses(row, next_column);
                    pixels.fill_planes::<false>(job.source, stage, recent_planes.skip_mut(get_slot(start)), addresses);
                }
                let ready = next_column..if end == padded_columns.end { columns.end } else { end - radius };
                let get_distances = |i: usize| recent_planes.get(get_slot(i));
                match radius {
                    1 => sums.add_row::<3>(*isa, band, row, ready.clone(), get_distances),
                    _ => sums.add_row::<5>(*isa, band, row, ready.clone(), get_distances),
                }
                next_column = ready.end;
                if row == j + radius {
                    sums.write_means(band, j, ready.clone(), band_masks, output.skip_mut(first_plane + ready.start));
                }
            }
        }
    }

    /// Calls `fill_tile` for every tile of source row `j`.
    pub fn fill_row(
        &mut self,
        job: &Job,
        j: usize,
        plane_rows: Range<usize>,
        output: &mut Planes<V>,
        first_plane: usize,
    ) {
        let width = self.pixels.problem.source.width;
        for start in (0..width).step_by(TILE_WIDTH) {
            let tile = Tile { j, columns: start..width.min(start + TILE_WIDTH), plane_rows: plane_rows.clone() };
            self.fill_tile(job, tile, output, first_plane);
        }
    }
}

enum Target<V: Lanes> {
    /// Every plane has the target's width.
    FullWidth(PackedImages<V, false>),
    /// Each source column has its own origin. There is a start for each column and chunk.
    Sliding(InterleavedTarget, Vec<BlockStart>),
    /// Each source pixel has its own origin.
    Centered(Box<CenteredDistances<V>>),
}

/// The distances between single pixels, without a context.
struct PixelDistances<V: Lanes> {
    isa: V::Isa,
    problem: Problem,
    band: Band,
    target: Target<V>,
    band_masks: Vec<V>,
}

impl<V: Lanes> PixelDistances<V> {
    /// Fills consecutive planes of `output`. With `MASKED`, labels outside the band cost `MAX`. This loop is
    /// compute-bound, so it prefetches one vector from each of `prefetch_addresses` for every vector that it writes.
    #[inline(never)]
    fn fill_planes<const MASKED: bool>(
        &self,
        source: Image,
        tile: Tile,
        output: PlanesMut<V>,
        prefetch_addresses: impl AsMut<[*const V]>,
    ) {
        vectorized!(self.isa, {
            // Local copies can stay in registers.
            let Tile { j, columns, plane_rows: rows } = tile;
            let (isa, layout, stride) = (self.isa, self.band.layout, output.stride);
            let (origin, pixel_count, chunk_count) = (self.band.rows[j].origin, columns.len(), layout.chunk_count);
            let output = &mut output.vectors[..pixel_count * stride];
            let mut prefetch_addresses = prefetch_addresses;
            let threshold = V::splat(isa, self.problem.threshold);
            for_word_groups!(self.problem.word_count, |first_word, W, ACCUMULATE| {
                let mut store = inlined!(|cost: &mut V, sum: V, band_mask: V| {
                    let distances = accumulate_distances::<V, ACCUMULATE>(sum, *cost, threshold);
                    *cost = if MASKED { distances.or(band_mask) } else { distances };
                    prefetch(prefetch_addresses.as_mut());
                });
                let mut pixels = [[[0; 8]; W]; TILE_WIDTH];
                for (i, pixel) in columns.clone().zip(&mut pixels) {
                    pixel.copy_from_slice(&source.get_words(i, j)[first_word..first_word + W]);
                }
                let masks = &self.band_masks[columns.start * chunk_count..];
                match &self.target {
                    // A block of the target stays in registers for all the source pixels.
                    Target::FullWidth(target) => {
                        for chunk in 0..chunk_count {
                            for v in rows.clone() {
                                let block = target.load_block::<W>(chunk, origin + v, first_word);
                                let compute_sum = inlined!(|pixel| {
                                    compute_block_distances::<V, W, false>(&block, &broadcast_pixel::<V, W>(isa, pixel))
                                });
                                let (mut offset, mut mask_index) = (layout.get_offset(chunk, v), chunk);
                                // Software pipelining by one pixel hides the latency of each sum.
                                let mut next_sum = compute_sum(&pixels[0]);
                                for pixel in &pixels[1..pixel_count] {
                                    let sum = std::mem::replace(&mut next_sum, compute_sum(pixel));
                                    store(&mut output[offset], sum, if MASKED { masks[mask_index] } else { sum });
                                    (offset, mask_index) = (offset + stride, mask_index + chunk_count);
                                }
                                let mask = if MASKED { masks[mask_index] } else { next_sum };
                                store(&mut output[offset], next_sum, mask);
                            }
                        }
                    }
                    // A source pixel stays in registers for its whole window. The next pixel's window is nearly the
                    // same, so the rows are processed in blocks that fit in the L1 cache.
                    Target::Sliding(target, starts) => {
                        let max_rows = (L1_TARGET_BYTES / (chunk_count * V::LANES * size_of::<[Word; W]>())).max(1);
                        let step = rows.len().div_ceil(rows.len().div_ceil(max_rows));
                        for rows in rows.clone().step_by(step).map(|start| start..rows.end.min(start + step)) {
                            let planes = output.chunks_exact_mut(stride);
                            for (index, (pixel, plane)) in pixels.iter().zip(planes).enumerate() {
                                let pixel = broadcast_pixel::<V, W>(isa, pixel);
                                let starts = &starts[(columns.start + index) * chunk_count..][..chunk_count];
                                let chunks = starts.iter().zip(&masks[index * chunk_count..]);
                                for (chunk, (start, &mask)) in chunks.enumerate() {
                                    for (v, cost) in rows.clone().zip(&mut plane[layout.get_range(chunk, &rows)]) {
                                        let block = target.load_block::<V, W>(isa, start, origin + v, first_word);
                                        store(cost, compute_block_distances::<V, W, true>(&block, &pixel), mask);
                                    }
                                }
                            }
                        }
                    }
                    Target::Centered(_) => unreachable!("centered bands have their own kernel"),
                }
            });
        })
    }
}
