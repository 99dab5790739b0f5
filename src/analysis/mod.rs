//! Image analysis: quality metrics, object segmentation and activation detection.

pub(crate) mod coordinates;
mod locate;
mod metrics;
mod report;
pub(crate) mod resample;
mod segment;
mod table;

pub use self::locate::{
    BackgroundModel, ClusterPeak, Detection, FrameDetections, GaussianFit, InputKind,
    LocateOptions, MapSummary, locate, render_activation_report,
};
pub(crate) use self::metrics::SsimNodes;
pub use self::metrics::{QualityMetrics, compute_masked_metrics, metrics};
pub use self::segment::{
    FieldClass, ObjectIntensity, SegmentOptions, Segmentation, SegmentedObject, ShapeClass, segment,
};
pub(crate) use self::segment::{InputNormalization, RegionMoments, preprocess_segmenter_input};
pub use self::table::ResultTable;
