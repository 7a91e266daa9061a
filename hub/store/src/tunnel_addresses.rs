//! Gives out nodes' addresses in the tunnel.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use postern_model::TunnelRange;
use sqlx::query;

use crate::{Error, ReadTx, Result, Setting, WriteTx};

impl ReadTx {
    pub async fn is_tunnel_address_taken(&mut self, address: Ipv4Addr) -> Result<bool> {
        let select =
            query("SELECT id FROM nodes WHERE tunnel_address = $1").bind(address.to_string());
        Ok(select.fetch_optional(&mut *self.db).await?.is_some())
    }
}

impl WriteTx {
    /// Goes round the range, so that an address is reused as late as can be. The first address is the resolver's.
    pub async fn next_tunnel_address(
        &mut self,
        TunnelRange(range): TunnelRange,
    ) -> Result<Ipv4Addr> {
        let last: Option<Ipv4Addr> = self.setting(Setting::LastTunnelAddress).await?;
        let given = last.map_or(0, |last| {
            last.to_bits().saturating_sub(range.network().to_bits() + 1)
        }) as usize;
        let all = range.hosts().skip(1);
        for address in all.clone().skip(given).chain(all.take(given)) {
            if !self.is_tunnel_address_taken(address).await? {
                self.set_setting(Setting::LastTunnelAddress, &address.to_string())
                    .await?;
                return Ok(address);
            }
        }
        Err(Error::TunnelRangeFull(range))
    }

    /// Makes the next addresses come from a quarter of the range further on. Past its end they start again.
    pub async fn skip_tunnel_addresses(&mut self) -> Result<()> {
        let Some::<Ipv4Net>(range) = self.setting(Setting::TunnelRange).await? else {
            return Ok(());
        };
        let last = self
            .setting(Setting::LastTunnelAddress)
            .await?
            .unwrap_or(range.network());
        let hostmask = range.hostmask().to_bits();
        let next =
            range.network().to_bits() | (last.to_bits().wrapping_add(hostmask / 4) & hostmask);
        self.set_setting(
            Setting::LastTunnelAddress,
            &Ipv4Addr::from(next).to_string(),
        )
        .await
    }
}
