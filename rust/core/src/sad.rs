//! L1 distances between descriptors, one vector of pixels at a time.
//!
//! A SAD (sum of absolute differences) instruction leaves one sum in each 64-bit lane. One word of `LANES` pixels is
//! therefore spread over several registers, the *parts*, in an order that makes packing their sums yield the costs in
//! lane order. If pixels are assigned to the parts `ROUND_ROBIN`, shifts replace the packs. That is slightly slower,
//! but the pixels of a register are then evenly spaced.

use fearless_simd::prelude::*;

use crate::{
    image::{GROUP_WORDS, Image, Word},
    isa::Isa,
    lanes::{Lanes, Words},
    plane::Layout,
};

/// `W` words of a vector of pixels. 32-bit costs use only two parts of each.
pub(crate) type Block<V, const W: usize> = [[Words<V>; 4]; W];

#[inline(always)]
pub(crate) const fn count_parts<V: Lanes>() -> usize {
    64 / V::BITS as usize
}

/// Runs `$body` for each group of `$count` words, starting at word `$first`. `$accumulate` is false for the first group.
macro_rules! for_word_groups {
    ($word_count:expr, |$first:ident, $count:ident, $accumulate:ident| $body:expr) => {{
        let $first = 0;
        if $word_count == 1 {
            const $count: usize = 1;
            const $accumulate: bool = false;
            $body
        } else {
            const $count: usize = $crate::image::GROUP_WORDS;
            {
                const $accumulate: bool = false;
                $body
            }
            for $first in ($count..$word_count).step_by($count) {
                const $accumulate: bool = true;
                $body
            }
        }
    }};
}
pub(crate) use for_word_groups;

/// Doubles a group's `sum`, adds the `previous` groups' result if `ACCUMULATE`, and truncates at `threshold`.
#[inline(always)]
pub(crate) fn accumulate_distances<V: Lanes, const ACCUMULATE: bool>(sum: V, previous: V, threshold: V) -> V {
    let doubled = sum.wrapping_add(sum);
    if ACCUMULATE { doubled.saturating_add(previous) } else { doubled }.min(threshold)
}

/// Returns the distances between the pixels of two blocks, lane by lane.
#[inline(always)]
pub(crate) fn compute_block_distances<V: Lanes, const W: usize, const ROUND_ROBIN: bool>(
    a: &Block<V, W>,
    b: &Block<V, W>,
) -> V {
    let isa = a[0][0].token();
    let mut sums = [Words::<V>::splat(isa, 0); 4];
    for (part, sum) in sums.iter_mut().enumerate().take(count_parts::<V>()) {
        for word in 0..W {
            *sum += isa.sad(a[word][part], b[word][part]);
        }
    }
    V::from_words(match (ROUND_ROBIN, count_parts::<V>()) {
        (true, 2) => sums[0] | sums[1] << 32,
        (true, _) => sums[0] | sums[1] << 16 | sums[2] << 32 | sums[3] << 48,
        (false, 2) => isa.pack(sums[0], sums[1]),
        (false, _) => isa.pack(isa.pack(sums[0], sums[1]), isa.pack(sums[2], sums[3])),
    })
}

/// Returns the distance between the descriptors that occupy the first `word_count` words of `a` and `b`.
#[inline(always)]
pub(crate) fn compute_pixel_distance(a: &[Word], b: &[Word], word_count: usize) -> u32 {
    // A fixed length lets the compiler emit SAD instructions.
    #[inline(always)]
    fn sum_groups<const BYTES: usize>(a: &[u8], b: &[u8]) -> u32 {
        let mut total = 0;
        for (a, b) in a.as_chunks::<BYTES>().0.iter().zip(b.as_chunks::<BYTES>().0) {
            let mut sum = 0;
            for index in 0..BYTES {
                sum += (i32::from(a[index]) - i32::from(b[index])).abs();
            }
            total += sum.cast_unsigned();
        }
        total
    }
    let (a, b) = (a[..word_count].as_flattened(), b[..word_count].as_flattened());
    if word_count == 1 { sum_groups::<8>(a, b) } else { sum_groups::<{ 8 * GROUP_WORDS }>(a, b) }
}

/// Returns the sum of the distances of several pairs of descriptors, which have `word_count` words each.
#[inline(always)]
pub(crate) fn sum_pixel_distances<S: Isa, const N: usize>(isa: S, pairs: [[&[Word]; 2]; N], word_count: usize) -> u32 {
    if !word_count.is_multiple_of(S::u64s::LEN) {
        return pairs.iter().map(|[a, b]| compute_pixel_distance(a, b, word_count)).sum();
    }
    let mut sums = S::u64s::splat(isa, 0);
    for [a, b] in pairs {
        for first_word in (0..word_count).step_by(S::u64s::LEN) {
            let load = inlined!(|words: &[Word]| -> S::u64s {
                S::u8s::from_slice(isa, words[first_word..][..S::u64s::LEN].as_flattened()).bitcast()
            });
            sums += isa.sad(load(a), load(b));
        }
    }
    sums.as_slice().iter().sum::<u64>() as u32
}

/// Returns a block with `pixel` in every lane.
#[inline(always)]
pub(crate) fn broadcast_pixel<V: Lanes, const W: usize>(isa: V::Isa, pixel: &[Word; W]) -> Block<V, W> {
    let mut block = [[Words::<V>::splat(isa, 0); 4]; W];
    for (registers, word) in block.iter_mut().zip(pixel) {
        *registers = [Words::<V>::splat(isa, u64::from_le_bytes(*word)); 4];
    }
    block
}

/// A batch of images, stored as one block for each vector of a plane.
pub(crate) struct PackedImages<V: Lanes, const ROUND_ROBIN: bool> {
    layout: Layout,
    word_count: usize,
    vectors: Vec<Words<V>>,
}

impl<V: Lanes, const ROUND_ROBIN: bool> PackedImages<V, ROUND_ROBIN> {
    pub fn new(isa: V::Isa, layout: Layout, word_count: usize) -> Self {
        let length = layout.chunk_count * layout.height * word_count * count_parts::<V>();
        Self { layout, word_count, vectors: vec![Words::<V>::splat(isa, 0); length] }
    }

    pub fn load_images(&mut self, images: &[Image]) {
        let Layout { width, height, chunk_count, batch_size } = self.layout;
        let part_count = count_parts::<V>();
        for (chunk, blocks) in self.vectors.chunks_exact_mut(height * self.word_count * part_count).enumerate() {
            let column_count = (width + chunk_count - 1 - chunk) / chunk_count;
            for (v, block) in blocks.chunks_exact_mut(self.word_count * part_count).enumerate() {
                for_word_groups!(self.word_count, |first_word, W, _ACCUMULATE| {
                    let block = &mut block[first_word * part_count..][..W * part_count];
                    for (image_index, image) in images.iter().enumerate() {
                        for column in 0..column_count {
                            let lane = (column * batch_size + image_index) % V::LANES;
                            let (part, slot) = match ROUND_ROBIN {
                                true => (lane % part_count, lane / part_count),
                                false => (lane / 2 % part_count, lane / (2 * part_count) * 2 + lane % 2),
                            };
                            let words = &image.get_words(column * chunk_count + chunk, v)[first_word..][..W];
                            for (word, bytes) in words.iter().enumerate() {
                                block[word * part_count + part][slot] = u64::from_le_bytes(*bytes);
                            }
                        }
                    }
                });
            }
        }
    }

    /// Returns `W` words, starting at `first_word`, of the pixels in row `v` of a chunk.
    #[inline(always)]
    pub fn load_block<const W: usize>(&self, chunk: usize, v: usize, first_word: usize) -> Block<V, W> {
        let start = ((chunk * self.layout.height + v) * self.word_count + first_word) * count_parts::<V>();
        let registers = &self.vectors[start..][..W * count_parts::<V>()];
        let mut block = [[registers[0]; 4]; W];
        for (index, register) in registers.iter().enumerate() {
            block[index / count_parts::<V>()][index % count_parts::<V>()] = *register;
        }
        block
    }
}
