//! pgdl's images: samples with axes and geometry, and their file formats. It does not depend on
//! the engine.

mod alignment;
pub mod buffer;
mod channels;
pub mod error;
pub mod header;
mod image;
pub mod io;
pub mod statistics;

pub use error::{Error, Result};
pub use image::{Image, compute_checksum};
pub use pgdl_core::{ErrorKind, Grid};
