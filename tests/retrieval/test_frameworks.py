"""LangChain and LlamaIndex index the manual through the server, with their own splitters' defaults."""

import pytest

from tests.server.serving import in_process
from tests.support import ROOT

pytestmark = pytest.mark.peers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PAGES = {path.name: path.read_text("utf-8") for path in sorted((ROOT / "docs").glob("*.md"))}
QUESTIONS = {
    "How do I turn a recording into subtitles with Whisper?": "speech.md",
    "How do I move an app from MediaPipe's LLM Inference API?": "mediapipe.md",
    "Which models can rerank search results?": "retrieval.md",
}


@pytest.fixture(scope="module")
def url():
    with pytest.MonkeyPatch.context() as patch, in_process(MINILM, "--truncate") as server:
        patch.setenv("LANGSMITH_TRACING", "false")
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield f"{server.url}/v1"


def test_langchain(url):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings
    from langchain_text_splitters import RecursiveCharacterTextSplitter

    chunks = RecursiveCharacterTextSplitter().create_documents(PAGES.values(), [{"page": name} for name in PAGES])
    embeddings = OpenAIEmbeddings(base_url=url, api_key="unused", check_embedding_ctx_length=False)
    store = InMemoryVectorStore.from_documents(chunks, embeddings)
    assert {question: store.similarity_search(question, 1)[0].metadata["page"] for question in QUESTIONS} == QUESTIONS


def test_llama_index(url):
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai import OpenAIEmbedding

    documents = [Document(text=text, id_=name) for name, text in PAGES.items()]
    index = VectorStoreIndex.from_documents(documents, embed_model=OpenAIEmbedding(api_base=url, api_key="unused"))
    retriever = index.as_retriever(similarity_top_k=1)
    assert {question: retriever.retrieve(question)[0].node.ref_doc_id for question in QUESTIONS} == QUESTIONS
