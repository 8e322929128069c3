//! Target images in a layout in which the block that starts at any column takes a few unaligned loads.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::{
    image::Image,
    lanes::{Lanes, Words},
    params::Problem,
    plane::Layout,
    sad::{Block, count_parts, for_word_groups},
};

/// A register holds evenly spaced pixels, so each row is stored as *runs* of such pixels, one run for each word.
pub(crate) struct InterleavedTarget {
    data: Vec<u64>,
    layout: Layout,
    part_count: usize,
    word_count: usize,
    run_length: usize,
    row_length: usize,
    /// For each image and column, the offset of its first word in a row.
    column_offsets: Vec<Vec<usize>>,
    /// The number of padding columns before column 0.
    margin: usize,
}

/// The offset in a row of the first word of each part of a block.
pub(crate) struct BlockStart {
    offsets: [usize; 4],
    max_offset: usize,
}

impl InterleavedTarget {
    /// Creates the buffer for planes of `layout` whose first column is any of `origins`.
    pub fn new<V: Lanes>(layout: Layout, problem: &Problem, origins: Range<isize>) -> Self {
        let (part_count, word_count) = (count_parts::<V>(), problem.word_count);
        let margin = origins.start.min(0).unsigned_abs();
        let padded_plane_width = layout.chunk_count * V::LANES / layout.batch_size;
        let column_count = margin + problem.target.width.max(origins.end.max(0).cast_unsigned() + padded_plane_width);
        let run_length = (column_count.div_ceil(layout.chunk_count) * layout.batch_size).div_ceil(part_count);
        let row_length = layout.chunk_count * part_count * word_count * run_length;
        let data = vec![0; problem.target.height * row_length];
        let mut target =
            Self { data, layout, part_count, word_count, run_length, row_length, column_offsets: Vec::new(), margin };
        let get_offsets = |lane| (0..problem.target.width.cast_signed()).map(|u| target.get_offset(u, lane)).collect();
        target.column_offsets = (0..layout.batch_size).map(get_offsets).collect();
        target
    }

    /// Returns the offset in a row of one lane of the vector that starts at column `u`.
    fn get_offset(&self, u: isize, lane: usize) -> usize {
        let Layout { chunk_count, batch_size, .. } = self.layout;
        let column = self.margin.wrapping_add_signed(u);
        let lane = column / chunk_count * batch_size + lane;
        let run = column % chunk_count * self.part_count + lane % self.part_count;
        run * self.word_count * self.run_length + lane / self.part_count
    }

    /// Copies the first `row_count` rows of each image.
    pub fn load_images(&mut self, images: &[Image], row_count: usize) {
        for (v, row) in self.data.chunks_exact_mut(self.row_length).take(row_count).enumerate() {
            for (image, offsets) in images.iter().zip(&self.column_offsets) {
                for_word_groups!(self.word_count, |first_word, W, _ACCUMULATE| {
                    let run_length = self.run_length;
                    let row = &mut row[first_word * run_length..];
                    for (u, &offset) in offsets.iter().enumerate() {
                        for (word, bytes) in image.get_words(u, v)[first_word..][..W].iter().enumerate() {
                            row[offset + word * run_length] = u64::from_le_bytes(*bytes);
                        }
                    }
                });
            }
        }
    }

    /// Returns the start of the block whose first lane is target column `u`.
    pub fn get_block_start<V: Lanes>(&self, u: isize) -> BlockStart {
        let offsets = std::array::from_fn(|part| self.get_offset(u, part % count_parts::<V>()));
        BlockStart { offsets, max_offset: offsets.into_iter().fold(0, usize::max) }
    }

    /// Returns `W` words, starting at `first_word`, of the block at `start` in row `v`.
    #[inline(always)]
    pub fn load_block<V: Lanes, const W: usize>(
        &self,
        isa: V::Isa,
        start: &BlockStart,
        v: usize,
        first_word: usize,
    ) -> Block<V, W> {
        let length = Words::<V>::LEN;
        let row = &self.data[v * self.row_length + first_word * self.run_length..];
        let row = &row[..start.max_offset + (W - 1) * self.run_length + length];
        let mut block = [[Words::<V>::splat(isa, 0); 4]; W];
        for (word, registers) in block.iter_mut().enumerate() {
            for (register, part_offset) in registers.iter_mut().zip(start.offsets).take(count_parts::<V>()) {
                let offset = part_offset + word * self.run_length;
                // SAFETY: `row` extends to the end of the last word of the part with the highest offset.
                *register = Words::<V>::from_slice(isa, unsafe { row.get_unchecked(offset..offset + length) });
            }
        }
        block
    }
}
