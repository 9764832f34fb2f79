//! A proxy that stands for a network link to a server.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Instant, sleep, sleep_until},
};

use crate::support::RUNTIME;

const PIECE_SIZE: usize = 256 << 10;
/// Linux lets a connection have 4 MiB unacknowledged, of which half is on its way there.
const BYTES_UNDER_WAY: usize = 2 << 20;
/// A timer that fires late must not make the wire look idle.
const TIMER_SLACK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Link {
    pub bytes_per_second: f64,
    /// Whether all connections share that rate, or each has it.
    pub is_shared: bool,
    pub round_trip: Duration,
}

/// When the wire is free for the next piece.
type Wire = Arc<Mutex<Instant>>;

struct Piece {
    bytes: Vec<u8>,
    arrives: Instant,
    _window: OwnedSemaphorePermit,
}

fn new_wire() -> Wire {
    Arc::new(Mutex::new(Instant::now()))
}

impl Link {
    /// Returns the host and port at which `server` is behind this link.
    pub fn start(self, server: &'static str) -> String {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        RUNTIME.spawn(async move {
            let shared = new_wire();
            while let Ok((client, _)) = listener.accept().await {
                let wire = if self.is_shared {
                    shared.clone()
                } else {
                    new_wire()
                };
                tokio::spawn(self.relay(client, server, wire));
            }
        });
        address
    }

    async fn relay(self, client: TcpStream, server: &str, wire: Wire) -> io::Result<()> {
        // The handshake takes a round trip.
        sleep(self.round_trip).await;
        let server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;

        let (from_client, to_client) = client.into_split();
        let (from_server, to_server) = server.into_split();
        tokio::select! {
            outcome = self.carry(from_client, to_server, new_wire()) => outcome,
            outcome = self.carry(from_server, to_client, wire) => outcome,
        }
    }

    async fn carry(
        self,
        mut from: OwnedReadHalf,
        mut to: OwnedWriteHalf,
        wire: Wire,
    ) -> io::Result<()> {
        let window = Arc::new(Semaphore::new(BYTES_UNDER_WAY));
        let (sender, mut pieces) = mpsc::unbounded_channel();
        let send = async move {
            loop {
                let mut bytes = Vec::with_capacity(PIECE_SIZE);
                if from.read_buf(&mut bytes).await? == 0 {
                    return io::Result::Ok(());
                }
                let room = window.clone().acquire_many_owned(bytes.len() as u32).await;
                let _ = sender.send(Piece {
                    _window: room.unwrap(),
                    arrives: self.book(&wire, bytes.len()),
                    bytes,
                });
            }
        };
        let deliver = async move {
            while let Some(piece) = pieces.recv().await {
                sleep_until(piece.arrives).await;
                to.write_all(&piece.bytes).await?;
            }
            Ok(())
        };
        tokio::try_join!(send, deliver)?;
        Ok(())
    }

    /// Takes the wire for this many bytes, and returns when they arrive.
    fn book(self, wire: &Wire, length: usize) -> Instant {
        let now = Instant::now();
        let mut free_at = wire.lock().unwrap();
        let on_the_wire = Duration::from_secs_f64(length as f64 / self.bytes_per_second);
        *free_at = (*free_at).max(now - TIMER_SLACK) + on_the_wire;
        (*free_at).max(now) + self.round_trip / 2
    }
}
