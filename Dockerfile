# docs/deploying.md says how to build and run this image.
FROM python:3.12-bookworm AS build
COPY . /source
RUN python -m venv /opt/warmturn && /opt/warmturn/bin/pip install --no-cache-dir /source

FROM python:3.12-slim-bookworm
COPY --from=build /opt/warmturn /opt/warmturn
RUN useradd --uid 1000 --create-home --home-dir /data warmturn
USER 1000
ENV PATH=/opt/warmturn/bin:$PATH
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["warmturn"]
CMD ["serve"]
