//! Tests of the NumPy format.

use pgdl::Grid;

use super::builders::{build_npy, build_npy_ramp};
use crate::common::files::*;

#[test]
fn npy_axes_after_the_third_index_frames() {
    let image = decode_image("a.npy", &build_npy_ramp(&[2, 2, 1, 2])).unwrap();
    assert_eq!(image.grid(), Grid::plane(2, 2));
    assert_eq!(image.frames().collect::<Vec<_>>(), [[0.0, 4.0, 2.0, 6.0], [1.0, 5.0, 3.0, 7.0]]);
    let fortran = decode_image("a.npy", &build_npy("'|u1'", "True", "(2, 3)", &[0; 6])).unwrap();
    assert_eq!((fortran.shape(), fortran.grid()), (vec![2, 3], Grid::plane(2, 3)));
}
