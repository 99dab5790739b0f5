//! Tests of reading and writing images.

mod builders;
mod conversion;
mod files;
mod layout;
mod nifti;
mod npy;
mod png;
mod properties;
