//! Cost planes: one cost for each index of a two-dimensional grid.
//!
//! A grid row occupies `chunk_count` vectors, interleaved: index u is lane `u / chunk_count` of chunk
//! `u % chunk_count`. Adjacent indices are therefore the same lane of adjacent chunks, and lanes are shifted only at
//! the two ends. Each chunk's column of vectors is contiguous. Lanes beyond the end of a row hold `MAX`.
//!
//! A small grid would leave lanes unused, so a plane can hold a *batch* of targets. Each index then occupies
//! `batch_size` consecutive lanes, one for each target.

use std::{marker::PhantomData, ops::Range};

use crate::{image::Size, lanes::Lanes};

/// A target pixel, (u, v).
pub(crate) type Label = (usize, usize);

/// The number of padding vectors at each end of a plane, for unaligned loads that extend beyond it.
const GUARD_VECTORS: usize = 1;

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub width: usize,
    pub height: usize,
    pub chunk_count: usize,
    /// A power of two, up to the number of lanes.
    pub batch_size: usize,
}

impl Layout {
    pub fn new<V: Lanes>(Size { width, height }: Size, batch_size: usize) -> Self {
        Self { width, height, chunk_count: width.div_ceil(V::LANES / batch_size), batch_size }
    }

    /// Returns the length of a plane.
    #[inline(always)]
    pub fn vector_count(&self) -> usize {
        self.chunk_count * self.height + 2 * GUARD_VECTORS
    }

    /// Returns the offset in a plane of one row of a chunk.
    #[inline(always)]
    pub fn get_offset(&self, chunk: usize, row: usize) -> usize {
        GUARD_VECTORS + chunk * self.height + row
    }

    /// Returns the offsets in a plane of `rows` of a chunk.
    #[inline(always)]
    pub fn get_range(&self, chunk: usize, rows: &Range<usize>) -> Range<usize> {
        self.get_offset(chunk, rows.start)..self.get_offset(chunk, rows.end)
    }

    /// Returns the element offset at which a chunk's [`Column`] starts. A `chunk` outside `0..chunk_count` wraps
    /// around with a lane shift, and the lanes that fall outside the row are then unspecified.
    pub fn get_column_start<V: Lanes>(&self, chunk: isize) -> usize {
        let chunk_count = self.chunk_count.cast_signed();
        let max_shift = (GUARD_VECTORS * V::LANES).cast_signed();
        let lane_shift = (chunk.div_euclid(chunk_count) * self.batch_size.cast_signed()).clamp(-max_shift, max_shift);
        (self.get_offset(chunk.rem_euclid(chunk_count).cast_unsigned(), 0) * V::LANES).wrapping_add_signed(lane_shift)
    }

    /// Returns, for each index of row 0, the element offset of the first target's cost. Rows are `LANES` apart.
    pub fn compute_element_offsets<V: Lanes>(&self) -> Vec<usize> {
        let get_offset =
            |u| self.get_offset(u % self.chunk_count, 0) * V::LANES + u / self.chunk_count * self.batch_size;
        (0..self.width).map(get_offset).collect()
    }

    /// Returns a chunk's vector of `get_cost(index)`, which is also called for the lanes beyond the end of the row.
    pub fn build_vector<V: Lanes>(&self, isa: V::Isa, chunk: usize, get_cost: impl Fn(usize) -> u64) -> V {
        V::from_fn(isa, |lane| get_cost((lane >> self.batch_size.ilog2()) * self.chunk_count + chunk))
    }

    /// Returns each lane's minimum over `rows` of a plane.
    #[inline(always)]
    pub fn find_lane_minima<V: Lanes>(&self, plane: &[V], rows: &Range<usize>) -> V {
        let mut minima = plane[self.get_offset(0, rows.start)];
        for chunk in 0..self.chunk_count {
            for &costs in &plane[self.get_range(chunk, rows)] {
                minima = minima.min(costs);
            }
        }
        minima
    }
}

/// Consecutive vectors of a plane that may start at any lane.
pub(crate) struct Column<'a, V> {
    first: *const V,
    plane: PhantomData<&'a [V]>,
}

impl<'a, V: Lanes> Column<'a, V> {
    #[inline(always)]
    pub fn new(plane: &'a [V], start: usize, row_count: usize) -> Self {
        Self { first: V::as_elements(plane)[start..][..row_count * V::LANES].as_ptr().cast(), plane: PhantomData }
    }

    /// # Safety
    /// `row` must be less than the `row_count` that was passed to `new`.
    #[inline(always)]
    pub unsafe fn get(&self, row: usize) -> V {
        // SAFETY: `new` checked that those rows are in the plane, and `Lanes` guarantees that any bits are a vector.
        unsafe { self.first.add(row).read_unaligned() }
    }
}

/// Planes of equal length in one allocation.
pub(crate) struct Planes<V> {
    vectors: Vec<V>,
    length: usize,
}

/// The planes of a [`Planes`] from some index onwards.
pub(crate) struct PlanesMut<'a, V> {
    pub vectors: &'a mut [V],
    /// The distance between the starts of consecutive planes.
    pub stride: usize,
}

impl<V: Lanes> Planes<V> {
    /// Creates `count` zeroed planes of `length` vectors.
    pub fn new(isa: V::Isa, count: usize, length: usize) -> Self {
        let mut vectors = Vec::with_capacity(count * Self::get_stride(length));
        advise_huge_pages(vectors.spare_capacity_mut());
        vectors.resize(count * Self::get_stride(length), V::splat(isa, 0));
        Self { vectors, length }
    }

    /// The stride is odd, so that equal offsets in different planes map to different cache sets.
    #[inline(always)]
    fn get_stride(length: usize) -> usize {
        length | 1
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &[V] {
        &self.vectors[index * Self::get_stride(self.length)..][..self.length]
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> &mut [V] {
        &mut self.vectors[index * Self::get_stride(self.length)..][..self.length]
    }

    /// Returns the planes at `indices`, in that order.
    ///
    /// # Panics
    /// Panics if the indices are equal or out of bounds.
    #[inline(always)]
    pub fn get_pair_mut(&mut self, indices: [usize; 2]) -> [&mut [V]; 2] {
        let (stride, length) = (Self::get_stride(self.length), self.length);
        // With `get_disjoint_mut`, the message loops execute more instructions.
        let [first, second] = indices;
        let (lower, upper) = self.vectors.split_at_mut(first.max(second) * stride);
        let (lower, upper) = (&mut lower[first.min(second) * stride..][..length], &mut upper[..length]);
        if first < second { [lower, upper] } else { [upper, lower] }
    }

    #[inline(always)]
    pub fn skip_mut(&mut self, plane_count: usize) -> PlanesMut<'_, V> {
        let stride = Self::get_stride(self.length);
        PlanesMut { vectors: &mut self.vectors[plane_count * stride..], stride }
    }
}

/// Faulting in 100 MB of 4 kB pages takes longer than a TRW-S iteration over them.
fn advise_huge_pages<T>(memory: &mut [T]) {
    cfg_select! {
        target_os = "linux" => {
            const HUGE_PAGE_BYTES: usize = 2 << 20;
            let start = memory.as_mut_ptr().cast::<u8>();
            let offset = start.align_offset(HUGE_PAGE_BYTES);
            let length = size_of_val(memory).saturating_sub(offset) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
            if length > 0 {
                // SAFETY: the range is within `memory`, and this advice changes no contents. A failure is harmless.
                unsafe { libc::madvise(start.add(offset).cast(), length, libc::MADV_HUGEPAGE) };
            }
        }
        _ => {
            _ = memory;
        }
    }
}
