//! Dot products of 16-bit fixed-point vectors, for exhaustive search among embeddings.

use ndarray::{Array2, ArrayView2};

use crate::{
    InstructionSet, Result,
    error::{check_not_empty, check_shape},
    isa::Isa,
};

/// The size of a block of references, which stays in the L1 cache while every probe is multiplied with it.
const BLOCK_BYTES: usize = 16 << 10;

/// Returns the dot product of each row of `probes` with each row of `references`. Sums wrap at 32 bits.
///
/// # Errors
/// [`ShapeMismatch`](crate::Error::ShapeMismatch) if the rows differ in length, and
/// [`EmptyArray`](crate::Error::EmptyArray) if their length is 0.
///
/// # Examples
/// ```
/// use facewarp_core::{InstructionSet, compute_dot_products, ndarray::array};
///
/// let (probes, references) = (array![[1, 2]], array![[3, 4], [5, -6]]);
/// let products = compute_dot_products(probes.view(), references.view(), InstructionSet::detect_best())?;
/// assert_eq!(products, array![[11, -7]]);
/// # Ok::<(), facewarp_core::Error>(())
/// ```
pub fn compute_dot_products(
    probes: ArrayView2<i16>,
    references: ArrayView2<i16>,
    instruction_set: InstructionSet,
) -> Result<Array2<i32>> {
    let length = probes.ncols();
    check_shape("references", references.shape(), &[references.nrows(), length])?;
    check_not_empty("each probe", &[length])?;
    let shape = (probes.nrows(), references.nrows());
    let mut products = vec![0; shape.0 * shape.1];
    let (probes, references) = (probes.as_standard_layout(), references.as_standard_layout());
    let [probes, references] =
        [probes.as_slice(), references.as_slice()].map(|slice| slice.expect("the layout is standard"));
    with_isa!(instruction_set, isa => fill_products(isa, probes, references, length, &mut products));
    Ok(Array2::from_shape_vec(shape, products).expect("there is one product for each pair"))
}

fn fill_products<S: Isa>(isa: S, probes: &[i16], references: &[i16], length: usize, products: &mut [i32]) {
    let reference_count = references.len() / length;
    let block_size = BLOCK_BYTES.div_ceil(size_of::<i16>() * length);
    vectorized!(isa, {
        for (block, references) in references.chunks(block_size * length).enumerate() {
            for (probe, products) in probes.chunks_exact(length).zip(products.chunks_exact_mut(reference_count)) {
                for (reference, product) in references.chunks_exact(length).zip(&mut products[block * block_size..]) {
                    let mut sum = 0i32;
                    for (&a, &b) in probe.iter().zip(reference) {
                        sum = sum.wrapping_add(i32::from(a) * i32::from(b));
                    }
                    *product = sum;
                }
            }
        }
    })
}
