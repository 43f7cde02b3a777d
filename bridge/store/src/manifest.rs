//! What is known of a batch as a whole. It is its stream's description, so one listing shows every
//! batch, and a batch can be cancelled while the store is full.

use inferry_schemas::Tenant;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{BLOCK_ROWS, Counts};

/// A smaller batch has shorter blocks, so that many workers can share it.
const LEAST_BLOCKS: u64 = 64;

/// A stream that another program made may have none of this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub version: u32,
    /// The input's name, for people.
    pub input: Option<String>,
    /// The SHA-256 of the input's rows.
    pub digest: Option<String>,
    pub rows: Option<u64>,
    /// Workers delete the batch once nothing has been written to it for this long.
    pub retention_seconds: Option<u64>,
    pub cancelled: bool,
    /// Text, so that a bad name from another program does not void the rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    #[serde(skip_serializing_if = "ApiState::is_empty")]
    pub api: ApiState,
    /// A later inferry's fields, which a change must keep.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// What gateways keep of a batch, for OpenAI's Batch API. Times are in Unix seconds.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ApiState {
    /// The uploaded file whose rows the gateways queue. The command line's batches have none.
    pub file: Option<String>,
    pub endpoint: Option<String>,
    pub window: Option<String>,
    /// When the rows that are left are given up.
    pub expires_at: Option<i64>,
    /// How long the batch is kept once it has ended.
    pub keep_seconds: Option<u64>,
    pub has_metadata: bool,
    pub started_at: Option<i64>,
    pub cancelling_at: Option<i64>,
    pub ended_at: Option<i64>,
    /// Set when it has ended, so that a poll need read nothing else.
    pub counts: Option<Counts>,
    pub has_expired: bool,
    /// Why the file could not be run.
    pub failure: Option<String>,
    pub is_output_deleted: bool,
    pub are_errors_deleted: bool,
}

impl Default for Manifest {
    fn default() -> Self {
        Self {
            version: 1,
            input: None,
            digest: None,
            rows: None,
            retention_seconds: None,
            cancelled: false,
            tenant: None,
            api: ApiState::default(),
            other: Map::new(),
        }
    }
}

impl Manifest {
    pub fn tenant(&self) -> Tenant {
        self.tenant.as_ref().and_then(|name| name.parse().ok()).unwrap_or_default()
    }

    /// Whether it is of an uploaded file that no gateway has read yet.
    pub fn is_unread(&self) -> bool {
        self.api.file.is_some() && self.rows.is_none()
    }

    /// The most rows in one of its messages.
    pub fn block_rows(&self) -> usize {
        let most = if self.version == 1 { 1 } else { BLOCK_ROWS as u64 };
        self.rows.map_or(most, |rows| rows / LEAST_BLOCKS).clamp(1, most) as usize
    }

    pub fn of_tenant(tenant: &Tenant) -> Self {
        Self { tenant: (!tenant.is_default()).then(|| tenant.to_string()), ..Self::default() }
    }

    pub(crate) fn of_stream(config: &Value) -> Self {
        let description = config["description"].as_str().unwrap_or_default();
        let fields: Value = serde_json::from_str(description).unwrap_or_default();
        // Of a newer version, only this field is known.
        let version = fields["version"].as_u64().and_then(|it| it.try_into().ok()).unwrap_or(1);
        Self { version, ..serde_json::from_value(fields).unwrap_or_default() }
    }
}

impl ApiState {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
