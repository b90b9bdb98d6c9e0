//! Buffers an urlencoded form, up to a size limit.

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt};

use crate::http_request::RequestHead;

pub(super) const DEFAULT_FORM_LIMIT: usize = 2 * 1024 * 1024;

/// The response to a form that cannot be buffered.
pub(super) struct Rejection {
    pub status: u16,
    pub message: String,
}

pub(super) fn is_form(head: &dyn RequestHead) -> bool {
    const MEDIA_TYPE: &[u8] = b"application/x-www-form-urlencoded";
    head.get_header_values("content-type").iter().any(|content_type| {
        let prefix = content_type.trim_ascii_start().get(..MEDIA_TYPE.len());
        prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(MEDIA_TYPE))
    })
}

pub(super) fn is_compressed(head: &dyn RequestHead) -> bool {
    let codings = head.get_header_values("content-encoding");
    codings.iter().any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
}

/// Reads `body` into memory, unless it is longer than `limit` bytes.
pub(super) async fn buffer_form<E>(
    head: &dyn RequestHead,
    mut body: impl Stream<Item = Result<Bytes, E>> + Unpin,
    limit: usize,
) -> Result<Bytes, Rejection> {
    let check_length = |length: usize| {
        if length <= limit {
            return Ok(());
        }
        Err(Rejection { status: 413, message: format!("The form is larger than {limit} bytes.") })
    };
    head.get_header_values("content-length")
        .into_iter()
        .filter_map(|length| str::from_utf8(length).ok()?.parse().ok())
        .try_for_each(check_length)?;
    let mut buffer = BytesMut::new();
    while let Some(chunk) = body.next().await {
        let chunk = chunk.map_err(|_| Rejection {
            status: 400,
            message: "The form could not be read.".into(),
        })?;
        check_length(buffer.len() + chunk.len())?;
        buffer.extend_from_slice(&chunk);
    }
    Ok(buffer.freeze())
}
