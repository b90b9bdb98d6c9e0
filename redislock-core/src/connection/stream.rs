//! The byte streams that carry the Redis protocol: TCP, TLS and Unix sockets.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

const KEEPALIVE_TIME: Duration = Duration::from_secs(30);

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {
    /// Registers the socket with the current runtime instead of the one that opened it.
    fn move_to_current_runtime(&mut self) -> io::Result<()>;

    /// Detaches the stream from its runtime. Each read and write then fails after `timeout`.
    fn into_blocking(self: Box<Self>, timeout: Duration) -> io::Result<Box<dyn BlockingStream>>;
}

pub(super) trait BlockingStream: Read + Write + Send {}

impl<T: Read + Write + Send> BlockingStream for T {}

impl Stream for TcpStream {
    fn move_to_current_runtime(&mut self) -> io::Result<()> {
        *self = Self::from_std(SockRef::from(&*self).try_clone()?.into())?;
        Ok(())
    }

    fn into_blocking(self: Box<Self>, timeout: Duration) -> io::Result<Box<dyn BlockingStream>> {
        Ok(Box::new(set_blocking(self.into_std()?, timeout)?))
    }
}

#[cfg(unix)]
impl Stream for tokio::net::UnixStream {
    fn move_to_current_runtime(&mut self) -> io::Result<()> {
        *self = Self::from_std(SockRef::from(&*self).try_clone()?.into())?;
        Ok(())
    }

    fn into_blocking(self: Box<Self>, timeout: Duration) -> io::Result<Box<dyn BlockingStream>> {
        Ok(Box::new(set_blocking(self.into_std()?, timeout)?))
    }
}

#[cfg(feature = "tls")]
impl Stream for tokio_rustls::client::TlsStream<TcpStream> {
    fn move_to_current_runtime(&mut self) -> io::Result<()> {
        self.get_mut().0.move_to_current_runtime()
    }

    fn into_blocking(self: Box<Self>, timeout: Duration) -> io::Result<Box<dyn BlockingStream>> {
        let (stream, session) = self.into_inner();
        Ok(Box::new(rustls::StreamOwned::new(session, set_blocking(stream.into_std()?, timeout)?)))
    }
}

/// Returns the same type, since the standard library's streams write without raising `SIGPIPE`.
fn set_blocking<S: Into<Socket> + From<Socket>>(stream: S, timeout: Duration) -> io::Result<S> {
    let socket: Socket = stream.into();
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    Ok(socket.into())
}

/// Connects to all of `addresses`, which must not be empty, and keeps the first that accepts.
pub(super) async fn connect_tcp(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let attempts = addresses.iter().map(|address| Box::pin(TcpStream::connect(*address)));
    let (stream, _) = select_ok(attempts).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_TIME))?;
    Ok(stream)
}

pub(super) async fn connect_unix(path: &std::path::Path) -> io::Result<Box<dyn Stream>> {
    cfg_select! {
        unix => { Ok(Box::new(tokio::net::UnixStream::connect(path).await?)) }
        _ => { Err(io::Error::new(io::ErrorKind::Unsupported, path.display().to_string())) }
    }
}
