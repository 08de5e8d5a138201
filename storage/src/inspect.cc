// The parts of RocksDB's C++ API that inspect.rs needs and the C API lacks.

#include <rocksdb/iterator.h>
#include <rocksdb/version.h>
#include <rocksdb/write_batch.h>

#include <algorithm>
#include <string>

using rocksdb::Slice;
using rocksdb::Status;

// As defined in RocksDB's db/c.cc.
struct rocksdb_iterator_t {
  rocksdb::Iterator* rep;
};
struct rocksdb_writebatch_t {
  rocksdb::WriteBatch rep;
};

namespace {

using MarkerCallback = void (*)(void* state, bool is_prepare, const char* name, size_t name_length);

class TransactionMarkerHandler final : public rocksdb::WriteBatch::Handler {
 public:
  TransactionMarkerHandler(void* state, MarkerCallback callback) : state_(state), callback_(callback) {}

  uint64_t unprepared_write_count() const { return unprepared_write_count_; }

  Status MarkBeginPrepare(bool) override {
    is_in_prepare_ = true;
    return Status::OK();
  }
  Status MarkEndPrepare(const Slice& name) override { return ReportMarker(true, name); }
  Status MarkCommit(const Slice& name) override { return ReportMarker(false, name); }
  Status MarkCommitWithTimestamp(const Slice& name, const Slice&) override { return ReportMarker(false, name); }
  Status MarkRollback(const Slice& name) override { return ReportMarker(false, name); }
  Status MarkNoop(bool) override { return Status::OK(); }

  Status PutCF(uint32_t, const Slice&, const Slice&) override { return CountWrite(); }
  Status TimedPutCF(uint32_t, const Slice&, const Slice&, uint64_t) override { return CountWrite(); }
  Status PutEntityCF(uint32_t, const Slice&, const Slice&) override { return CountWrite(); }
  Status PutBlobIndexCF(uint32_t, const Slice&, const Slice&) override { return CountWrite(); }
  Status MergeCF(uint32_t, const Slice&, const Slice&) override { return CountWrite(); }
  Status DeleteCF(uint32_t, const Slice&) override { return CountWrite(); }
  Status SingleDeleteCF(uint32_t, const Slice&) override { return CountWrite(); }
  Status DeleteRangeCF(uint32_t, const Slice&, const Slice&) override { return CountWrite(); }

 private:
  Status ReportMarker(bool is_prepare, const Slice& name) {
    is_in_prepare_ = false;
    callback_(state_, is_prepare, name.data(), name.size());
    return Status::OK();
  }

  Status CountWrite() {
    if (!is_in_prepare_) {
      ++unprepared_write_count_;
    }
    return Status::OK();
  }

  void* state_;
  MarkerCallback callback_;
  bool is_in_prepare_ = false;
  uint64_t unprepared_write_count_ = 0;
};

}  // namespace

extern "C" {

// The C++ ABI differs between minor versions, so the functions below require this to be true.
bool shardsplit_headers_match_library() noexcept {
  return rocksdb::GetRocksVersionAsString(/*with_patch=*/false) ==
         std::to_string(ROCKSDB_MAJOR) + "." + std::to_string(ROCKSDB_MINOR);
}

// Whether the entry at the valid `iterator` has a column other than the default one.
bool shardsplit_iter_has_named_columns(const rocksdb_iterator_t* iterator) noexcept {
  return std::ranges::any_of(iterator->rep->columns(), [](const auto& column) { return !column.name().empty(); });
}

// Calls `callback` for each prepare, commit and rollback marker of `batch`. Returns the number of
// writes outside prepared transactions.
uint64_t shardsplit_writebatch_visit_markers(const rocksdb_writebatch_t* batch, void* state,
                                             MarkerCallback callback) noexcept {
  TransactionMarkerHandler handler(state, callback);
  // WAL recovery parses the batch next, and reports a malformed one.
  batch->rep.Iterate(&handler).PermitUncheckedError();
  return handler.unprepared_write_count();
}
}
