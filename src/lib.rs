//! Simulate, denoise, reconstruct and analyse 2D and 3D biomedical images with physics-guided neural
//! networks, on any Vulkan, Metal or DX12 GPU or on the CPU. Research software;
//! not for clinical use.
//!
//! The four workflows share one calling convention, `workflow(&device, &input, &options)`:
//! [`denoise()`], [`reconstruct()`], [`segment`] and [`locate`]. The `examples` directory has a
//! program for each.
//!
//! # Denoising a file
//!
//! A [`Denoiser`] keeps its compiled network between images.
//!
//! ```no_run
//! use pgdl::io::{self, Output, Overwrite};
//! use pgdl::{Denoiser, Device, DeviceChoice};
//!
//! let output = Output::new("clean.nii.gz", Overwrite::Refuse)?;
//! let device = Device::open(&DeviceChoice::Auto)?;
//! let denoised = Denoiser::new(&device, Default::default()).denoise(&io::read("scan.nii.gz")?)?;
//! io::write(&denoised.image, output)?;
//! # Ok::<(), pgdl::Error>(())
//! ```
//!
//! [`train`] creates models, and [`graph`] is the compute engine. The library prints nothing: it
//! reports through the `log` crate. CPU work runs on the current rayon thread pool.

pub mod analysis;
pub mod assess;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
pub mod denoise;
pub mod error;
mod filter;
#[cfg(test)]
mod graph_tests;
mod inference;
pub mod instrument;
mod least_squares;
mod line_transform;
pub mod nn;
pub mod noise;
pub mod phantom;
pub mod physics;
mod random;
pub mod reconstruct;
pub mod report;
pub mod reproduce;
mod scene;
mod settings;
pub mod train;

pub use analysis::{LocateOptions, SegmentOptions, locate, segment};
pub use denoise::{DenoiseOptions, Denoiser, denoise};
pub use error::{Error, ErrorKind, Result};
pub use inference::ModelChoice;
pub use nn::Model;
pub use pgdl_core::Grid;
pub use pgdl_engine::{Device, DeviceChoice, Precision, backend, graph};
pub use pgdl_image::{Image, io};
pub use reconstruct::{ReconstructOptions, reconstruct};
