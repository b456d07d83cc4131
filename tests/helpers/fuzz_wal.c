/* A libFuzzer target for the compact-wal flavor's record decoder. test_compact_wal.py builds it. */
#include "postgres_fe.h"

#include "access/xlogreader.h"

int LLVMFuzzerTestOneInput(const uint8 *data, size_t size);

/* Both buffers have just the size that they must, so that the sanitizer sees any step outside. */
int LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
    static XLogReaderState *reader;
    size_t length = SizeOfXLogRecord + size, payload;
    XLogRecord *record = calloc(1, length);
    DecodedXLogRecord *decoded = malloc(DecodeXLogRecordRequiredSpace(length));
    char *error;

    reader = reader ?: XLogReaderAllocate(16 << 20, NULL, XL_ROUTINE(NULL), NULL);
    record->xl_tot_len = length;
    memcpy((char *)record + SizeOfXLogRecord, data, size);
    if (DecodeXLogRecord(reader, decoded, record, 0, &error)) {
        payload = decoded->main_data_len;
        for (int id = 0; id <= decoded->max_block_id; id++) {
            DecodedBkpBlock *block = &decoded->blocks[id];

            if (block->in_use)
                payload += block->data_len + (block->has_image ? block->bimg_len : 0);
        }
        if (payload > size || decoded->size > DecodeXLogRecordRequiredSpace(length))
            abort();
    }
    free(record);
    free(decoded);
    return 0;
}
