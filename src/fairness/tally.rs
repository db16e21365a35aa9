//! How many of something each tenant and each user holds.

use std::sync::Arc;

use foldhash::HashMap;

use crate::caller::{Owner, Tenant};

#[derive(Default)]
pub struct Tally {
    total: usize,
    tenants: HashMap<Tenant, TenantTally>,
}

#[derive(Default)]
struct TenantTally {
    total: usize,
    users: HashMap<Arc<str>, usize>,
}

impl Tally {
    pub fn add(&mut self, owner: &Owner) {
        let tenant = self.tenants.entry(owner.tenant.clone()).or_default();
        *tenant.users.entry(owner.user.clone()).or_default() += 1;
        tenant.total += 1;
        self.total += 1;
    }

    pub fn remove(&mut self, owner: &Owner) {
        let Some(tenant) = self.tenants.get_mut(&owner.tenant) else {
            return;
        };
        match tenant.users.get_mut(&owner.user) {
            Some(held) if *held > 1 => *held -= 1,
            _ => drop(tenant.users.remove(&owner.user)),
        }
        tenant.total -= 1;
        self.total -= 1;
        // The last tenant stays, or a lone caller would cost an allocation each time.
        if tenant.total == 0 && self.tenants.len() > 1 {
            self.tenants.remove(&owner.tenant);
        }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn of_tenant(&self, tenant: &Tenant) -> usize {
        self.tenants.get(tenant).map_or(0, |tenant| tenant.total)
    }

    pub fn of_user(&self, owner: &Owner) -> usize {
        let tenant = self.tenants.get(&owner.tenant);
        let held = tenant.and_then(|tenant| tenant.users.get(&owner.user));
        held.copied().unwrap_or(0)
    }

    pub fn of_largest_tenant(&self) -> usize {
        let totals = self.tenants.values().map(|tenant| tenant.total);
        totals.max().unwrap_or(0)
    }

    pub fn of_largest_user_in(&self, tenant: &Tenant) -> usize {
        let tenant = self.tenants.get(tenant);
        let largest = tenant.and_then(|tenant| tenant.users.values().max());
        largest.copied().unwrap_or(0)
    }
}
