//! Descriptor images in the kernels' memory layout: bytes, in words of eight channels.

use std::borrow::Cow;

use ndarray::{Array4, ArrayView4, s};

use crate::{
    Result,
    error::{check_limit, check_not_empty, check_shape},
};

pub(crate) type Word = [u8; 8];

/// The number of words that a kernel keeps in registers. A descriptor is one word, or a whole number of groups.
pub(crate) const GROUP_WORDS: usize = 4;
const MAX_CHANNELS: usize = 16_384;
pub(crate) const MAX_SIDE: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    /// Returns the size if both sides are within the limit.
    pub fn try_new(width: usize, height: usize) -> Result<Self> {
        check_limit("the longer image side", width.max(height) as u64, MAX_SIDE as u64)?;
        Ok(Self { width, height })
    }

    pub fn pixel_count(self) -> usize {
        self.width * self.height
    }

    pub fn transpose(self) -> Self {
        Self { width: self.height, height: self.width }
    }
}

/// Descriptor images of one size.
///
/// ```
/// use facewarp_core::{DescriptorStack, ndarray::Array4};
///
/// let descriptors = Array4::zeros((3, 48, 64, 32));
/// assert_eq!(DescriptorStack::new(descriptors.view())?.len(), 3);
/// # Ok::<(), facewarp_core::Error>(())
/// ```
#[derive(Clone)]
pub struct DescriptorStack<'a> {
    bytes: Cow<'a, [u8]>,
    image_count: usize,
    pub(crate) size: Size,
    pub(crate) channel_count: usize,
}

impl<'a> DescriptorStack<'a> {
    /// Wraps an array of shape (images, height, width, channels).
    ///
    /// A contiguous array with 8 channels or a multiple of 32 is borrowed. Any other is copied and zero-padded.
    ///
    /// # Errors
    /// [`EmptyArray`](crate::Error::EmptyArray) if the height, width or channel count is 0, and
    /// [`LimitExceeded`](crate::Error::LimitExceeded) if one of them is above 16,384.
    pub fn new(array: ArrayView4<'a, u8>) -> Result<Self> {
        let (image_count, height, width, channel_count) = array.dim();
        check_not_empty("descriptors", &array.shape()[1..])?;
        check_limit("the number of channels", channel_count as u64, MAX_CHANNELS as u64)?;
        let size = Size::try_new(width, height)?;
        let padded_count = size_of::<Word>() * count_words(channel_count);
        let bytes = match array.to_slice() {
            Some(bytes) if padded_count == channel_count => Cow::Borrowed(bytes),
            _ => {
                let mut padded = Array4::zeros((image_count, height, width, padded_count));
                padded.slice_mut(s![.., .., .., ..channel_count]).assign(&array);
                Cow::Owned(padded.into_raw_vec_and_offset().0)
            }
        };
        Ok(Self { bytes, image_count, size, channel_count })
    }

    /// Returns the number of images.
    pub fn len(&self) -> usize {
        self.image_count
    }

    /// Returns whether there are no images.
    pub fn is_empty(&self) -> bool {
        self.image_count == 0
    }

    pub(crate) fn get_image(&self, index: usize) -> Image<'_> {
        let word_count = count_words(self.channel_count);
        let length = self.size.pixel_count() * word_count;
        let words = &self.bytes.as_chunks().0[index * length..][..length];
        Image { words, x_stride: word_count, y_stride: self.size.width * word_count }
    }

    pub(crate) fn get_only_image(&self, name: &'static str) -> Result<Image<'_>> {
        let get_shape = |image_count| [image_count, self.size.height, self.size.width, self.channel_count];
        check_shape(name, &get_shape(self.image_count), &get_shape(1))?;
        Ok(self.get_image(0))
    }

    /// Returns the rounded mean of each 2×2 block. The last row or column of an odd size is replicated.
    pub(crate) fn downsample(&self) -> DescriptorStack<'static> {
        let size = Size { width: self.size.width.div_ceil(2), height: self.size.height.div_ceil(2) };
        let word_count = count_words(self.channel_count);
        let pixel_bytes = word_count * size_of::<Word>();
        let mut bytes = vec![0; self.image_count * size.pixel_count() * pixel_bytes];
        for (row_index, row) in bytes.chunks_exact_mut(size.width * pixel_bytes).enumerate() {
            let image = self.get_image(row_index / size.height);
            let top = 2 * (row_index % size.height);
            let bottom = (top + 1).min(self.size.height - 1);
            for (x, means) in row.chunks_exact_mut(pixel_bytes).enumerate() {
                let (left, right) = (2 * x, (2 * x + 1).min(self.size.width - 1));
                let get_bytes = |x, y| image.get_descriptor(x, y, word_count).as_flattened();
                let upper = get_bytes(left, top).iter().zip(get_bytes(right, top));
                let lower = get_bytes(left, bottom).iter().zip(get_bytes(right, bottom));
                for (mean, ((&a, &b), (&c, &d))) in means.iter_mut().zip(upper.zip(lower)) {
                    *mean = ((u16::from(a) + u16::from(b) + u16::from(c) + u16::from(d) + 2) / 4) as u8;
                }
            }
        }
        DescriptorStack { bytes: bytes.into(), image_count: self.image_count, size, channel_count: self.channel_count }
    }
}

/// Returns the number of words in a padded descriptor.
pub(crate) fn count_words(channel_count: usize) -> usize {
    if channel_count <= 8 { 1 } else { channel_count.div_ceil(8).next_multiple_of(GROUP_WORDS) }
}

/// A strided view of one descriptor image.
#[derive(Clone, Copy, Default)]
pub(crate) struct Image<'a> {
    words: &'a [Word],
    x_stride: usize,
    y_stride: usize,
}

impl<'a> Image<'a> {
    /// Returns a slice that starts with the words of pixel (`x`, `y`).
    #[inline(always)]
    pub fn get_words(self, x: usize, y: usize) -> &'a [Word] {
        &self.words[x * self.x_stride + y * self.y_stride..]
    }

    /// Returns the `word_count` words of pixel (`x`, `y`).
    #[inline(always)]
    pub fn get_descriptor(self, x: usize, y: usize, word_count: usize) -> &'a [Word] {
        let start = x * self.x_stride + y * self.y_stride;
        &self.words[start..start + word_count]
    }

    pub fn transpose(self) -> Self {
        Self { x_stride: self.y_stride, y_stride: self.x_stride, ..self }
    }

    pub fn skip_rows(self, row_count: usize) -> Self {
        Self { words: self.get_words(0, row_count), ..self }
    }
}
