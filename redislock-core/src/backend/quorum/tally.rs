//! Combines the members' replies to one operation into one outcome.

use crate::lock_info::LockInfo;
use crate::protocol::{Action, BackendError, BackendErrorKind, Grant, Outcome};

pub(super) fn count_majority(member_count: usize) -> usize {
    member_count / 2 + 1
}

pub(super) struct Tally {
    action: Action,
    member_count: usize,
    yes_count: usize,
    no_count: usize,
    errors: Vec<BackendError>,
    /// The grant with the greatest token.
    grant: Option<Grant>,
    /// How many members returned the token of `grant`.
    token_count: usize,
    lock_info: Option<Box<LockInfo>>,
}

impl Tally {
    pub fn new(action: Action, member_count: usize) -> Self {
        Self {
            action,
            member_count,
            yes_count: 0,
            no_count: 0,
            errors: Vec::new(),
            grant: None,
            token_count: 0,
            lock_info: None,
        }
    }

    pub fn add_vote(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Failed(error) => return self.errors.push(error),
            Outcome::Busy { .. } | Outcome::Outvoted { .. } | Outcome::Absent => {
                return self.no_count += 1;
            }
            Outcome::Granted(grant) => match &mut self.grant {
                Some(greatest) if greatest.token > grant.token => {}
                Some(greatest) if greatest.token == grant.token => {
                    greatest.reserve_tokens &= grant.reserve_tokens;
                    self.token_count += 1;
                }
                _ => (self.grant, self.token_count) = (Some(grant), 1),
            },
            Outcome::Found(info) if !info.holders.is_empty() || self.lock_info.is_none() => {
                self.lock_info = Some(info);
            }
            Outcome::Found(_) | Outcome::Recorded(_) | Outcome::Done => {}
        }
        self.yes_count += 1;
    }

    /// Whether the members that have not replied justify only a short wait.
    pub fn may_close(&self) -> bool {
        self.is_decided()
            || self.errors.len() > self.count_spare_members()
            || (self.has_majority_replied() && !matches!(self.action, Action::Renew { .. }))
    }

    pub fn is_decided(&self) -> bool {
        match self.action {
            _ if self.yes_count + self.no_count + self.errors.len() == self.member_count => true,
            Action::Evict { .. } => false,
            Action::Release { .. } => self.is_won() || self.is_rejected(),
            _ => self.is_won() || (self.is_rejected() && self.has_majority_replied()),
        }
    }

    /// Whether only a minority has recorded the token of a granted acquire.
    pub fn needs_write_back(&self) -> bool {
        self.token_count < count_majority(self.member_count)
    }

    pub fn get_outcome(&self) -> Outcome {
        let has_replies = self.has_majority_replied();
        match self.action {
            Action::Acquire { .. } => match self.grant {
                Some(grant) if self.is_won() => {
                    // A write-back always reserves.
                    let reserve_tokens = grant.reserve_tokens || self.needs_write_back();
                    Outcome::Granted(Grant { reserve_tokens, ..grant })
                }
                _ if has_replies => Outcome::Outvoted { split: self.yes_count > 0 },
                _ => self.describe_failure(),
            },
            Action::Inspect if has_replies && !self.is_rejected() => {
                self.lock_info.clone().map_or(Outcome::Absent, Outcome::Found)
            }
            Action::Evict { .. } if has_replies && self.yes_count > 0 => Outcome::Done,
            _ if self.is_won() => Outcome::Done,
            _ if self.is_rejected() => Outcome::Absent,
            Action::Release { .. } if has_replies => Outcome::Done,
            _ => self.describe_failure(),
        }
    }

    fn describe_failure(&self) -> Outcome {
        // A kind of error applies to the quorum only if it alone rules out a majority.
        let is_decisive = |kind: &&BackendErrorKind| {
            self.errors.iter().filter(|it| it.kind == **kind).count() > self.count_spare_members()
        };
        let kind = self.errors.iter().map(|error| &error.kind).find(is_decisive);
        let kind = kind.cloned().unwrap_or(BackendErrorKind::Transient);
        let reasons: Vec<_> = self.errors.iter().map(|error| &*error.reason).collect();
        let error = BackendError::new(kind, "no majority of the quorum", reasons.join("; "));
        let unchanged_count = self.no_count + self.errors.iter().filter(|it| !it.in_doubt).count();
        Outcome::Failed(BackendError { in_doubt: unchanged_count < self.member_count, ..error })
    }

    fn count_spare_members(&self) -> usize {
        self.member_count - count_majority(self.member_count)
    }

    fn is_won(&self) -> bool {
        self.yes_count >= count_majority(self.member_count)
    }

    fn is_rejected(&self) -> bool {
        self.no_count > self.count_spare_members()
    }

    fn has_majority_replied(&self) -> bool {
        self.yes_count + self.no_count >= count_majority(self.member_count)
    }
}
